"""What a graph holds that no region takes, and why."""

from collections.abc import Iterator, Sequence

import torch
from torch import fx

from autoselect.catalogue import tracing
from autoselect.catalogue.registry import ops_with_alias
from autoselect.core.dtypes import FLOATS, dtype_name
from autoselect.model import dynamo_internals, endings, losses, numpy_internals, places, steps
from autoselect.model.chain import Chain
from autoselect.model.partition import Partition
from autoselect.model.places import Note
from autoselect.region import graph
from autoselect.region.readers.call import NotFusable
from autoselect.runtime.call_counts import GRAPH_BREAK, NO_REGION, Place

_EXPLAINED = "Explanation: "
_PLAINER = {"step_unsupported": "Dynamo stopped at this line, as for a break in code that it calls"}
_FUSED_BY_TORCH = ("transformer_encoder_layer_fwd", "native_multi_head_attention")
_NUMPY = (
    "NumPy runs as written, since a trace would change its precision. So may the rest of a "
    "function that uses a NumPy value; use Python's numbers, or move that into a helper"
)
_SIGNS_OF_NUMPY = (numpy_internals.TITLE, "trace_numpy", "wrap <class 'numpy.", "numpy.<ufunc")
_MOST_TOLD = 3
_IN_A_SUBGRAPH = "it lies inside an autograd.Function, a torch.cond or the like"


def graph_break(location: str | None, reason: str) -> Note:
    """Dynamo gives a title, then in later versions an explanation, and then pages of hints."""
    if any(sign in reason for sign in _SIGNS_OF_NUMPY):
        return Place(GRAPH_BREAK, location=location), _NUMPY
    title, *lines = map(str.strip, reason.strip().split("\n"))
    explained = [line.removeprefix(_EXPLAINED) for line in lines if line.startswith(_EXPLAINED)]
    if title.endswith(":"):  # A compiler has raised what follows.
        title, explained = title.removesuffix(":"), lines
    told = ": ".join([_PLAINER.get(title, title), *explained[:1]])
    return Place(GRAPH_BREAK, location=location), told


def _op_name(node: fx.Node) -> str | None:
    if node.target is tracing.call:
        return tracing.op_for(str(node.args[0])).name
    name = graph.name(node)
    # `x.max()` is spelled like an op, and is none.
    is_op = any(name == op.aliases[0] for op in ops_with_alias(name)) or name == losses.NAME
    return name if is_op else None


def _reason(node: fx.Node, partition: Partition) -> str:
    if (dtype := dtype_name(graph.value(node).dtype)) not in FLOATS:
        return f"unsupported dtype: no kernel takes {dtype}"
    if rounding := partition.feeding.get(node):
        line = (graph.location(rounding) or "").rpartition(":")[2]
        where = f"`{endings.step_name(rounding)}`" + (line and f" on line {line}")
        return (
            f"its result decides an integer, a comparison or an unknown step ({where}), "
            "as its last bit could"
        )
    if graph.name(node) == losses.NAME:
        return losses.LIMITS
    if isinstance(refusal := partition.readings[node], NotFusable):
        return endings.why_no_step(node, refusal)
    return "no kernel takes these arguments" if _op_name(node) else endings.ONE_STEP


def notes_inside(module: fx.GraphModule, call: fx.Node) -> Iterator[Note]:
    """For a call that holds ops of its own, where no region is looked for."""
    if graph.name(call) in _FUSED_BY_TORCH:
        yield places.of_node(call, graph.name(call)), "torch runs all of it as one op"
    attributes = (node for node in call.all_input_nodes if node.op == "get_attr")
    held = (getattr(module, str(node.target), None) for node in attributes)
    for body in (each for each in held if isinstance(each, fx.GraphModule)):
        for node in body.graph.nodes:
            yield from notes_inside(body, node)
            if graph.is_float_tensor(node) and (name := _op_name(node)):
                yield places.of_node(node, name), _IN_A_SUBGRAPH


def _why_no_region(results: Sequence[fx.Node], partition: Partition) -> Iterator[Note]:
    """One note, on the first few kinds of step."""
    first = {endings.step_name(node): node for node in reversed(results) if steps.does_work(node)}
    told = list(first.items())[::-1][:_MOST_TOLD]
    if told:
        reasons = (f"`{name}`: {_reason(node, partition)}" for name, node in told)
        yield places.of_node(told[0][1], NO_REGION), ". ".join(reasons)


def notes_on(
    module: fx.GraphModule, partition: Partition, chains: Sequence[Chain], is_told: bool
) -> Iterator[Note]:
    """`is_told` says whether the graph has a note already."""
    taken = {step for chain in chains for step in chain.steps}
    calls = (node for node in partition.nodes if node.op.startswith("call") and node not in taken)
    results = [node for node in calls if isinstance(graph.value(node), torch.Tensor)]
    for node in results:
        if graph.value(node).is_floating_point() and (name := _op_name(node)):
            is_told = True
            yield places.of_node(node, name), _reason(node, partition)
    if ending := dynamo_internals.break_that_ends(module):
        yield graph_break(*ending)
    elif not (chains or is_told):
        yield from _why_no_region(results, partition)
