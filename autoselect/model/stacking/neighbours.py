"""What a compiler loses around an op that it cannot look into."""

from collections.abc import Iterator

from torch import fx

from autoselect.model.chain import Chain
from autoselect.region import graph

# A compiler leaves these to a library, so their operands and results are in memory in any case.
_LIBRARY_CALLS = (*graph.CONTRACTIONS, "conv3d", "scaled_dot_product_attention")


def _passes_on(node: fx.Node) -> bool:
    return graph.name(node) in graph.MAY_BE_VIEWS or graph.is_idle_dropout(node)


def _needs_memory(node: fx.Node) -> bool:
    return node.op in ("placeholder", "get_attr", "output") or graph.name(node) in _LIBRARY_CALLS


def _readers(node: fx.Node) -> Iterator[fx.Node]:
    for user in node.users:
        yield from _readers(user) if _passes_on(user) else [user]


def _is_stored_anyway(node: fx.Node) -> bool:
    while _passes_on(node):
        node = graph.subject_of(node)
    return any(map(_needs_memory, (node, *_readers(node))))


def extra_passes(chain: Chain) -> int:
    """How many whole tensors would go through memory that fused code keeps in registers."""
    whole = graph.shape(chain.results[-1])
    operands = [x for x in chain.operands if not graph.is_number(x) and graph.shape(x) == whole]
    # Earlier results are read both here and elsewhere, so a compiler stores them too.
    return sum(not _is_stored_anyway(node) for node in (*operands, chain.results[-1]))


def has_convolutions(dynamo_graph: fx.Graph) -> bool:
    """A compiler then chooses the images' layout, which an opaque op would undo."""
    return any(graph.name(node) in ("conv2d", "conv3d") for node in dynamo_graph.nodes)
