"""What a graph holds that no region takes, and why."""

from collections.abc import Iterator, Sequence

import torch
from torch import fx

from autoselect.catalogue import tracing
from autoselect.catalogue.registry import ops_with_alias
from autoselect.core.dtypes import FLOATS, dtype_name
from autoselect.model import dynamo_internals, losses, places
from autoselect.model.partition import Chain
from autoselect.model.places import Note
from autoselect.region import graph
from autoselect.region.roundings import feeding_roundings
from autoselect.runtime.call_counts import GRAPH_BREAK, Place

_EXPLAINED = "Explanation: "
_PLAINER = {"step_unsupported": "Dynamo stopped at this line, as for a break in code that it calls"}
_FUSED_BY_TORCH = ("transformer_encoder_layer_fwd", "native_multi_head_attention")
_IN_A_SUBGRAPH = "it lies inside an autograd.Function, a torch.cond or the like"


def graph_break(location: str | None, reason: str) -> Note:
    """Dynamo gives a title, then in later versions an explanation, and then pages of hints."""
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


def _reason(node: fx.Node, feeding: set[fx.Node]) -> str:
    if (dtype := dtype_name(graph.value(node).dtype)) not in FLOATS:
        return f"unsupported dtype: no kernel takes {dtype}"
    if node in feeding:
        return (
            "its result decides an integer, a comparison or an unknown step, as its last bit could"
        )
    if graph.name(node) == losses.NAME:
        return losses.LIMITS
    return "no kernel takes these arguments, as for a dimension but the last, or integer operands"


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


def notes_on(module: fx.GraphModule, chains: Sequence[Chain]) -> Iterator[Note]:
    nodes, taken = list(module.graph.nodes), {step for chain in chains for step in chain.steps}
    feeding = feeding_roundings(nodes)
    for node in nodes:
        result = graph.value(node)
        is_float = isinstance(result, torch.Tensor) and result.is_floating_point()
        if is_float and node not in taken and (name := _op_name(node)):
            yield places.of_node(node, name), _reason(node, feeding)
    if ending := dynamo_internals.break_that_ends(module):
        yield graph_break(*ending)
