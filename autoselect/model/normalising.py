"""Makes a graph's edges tell the whole story, without changing what it does."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from autoselect.core import torch_internals
from autoselect.formula.tree import Node
from autoselect.model import steps
from autoselect.region import graph

_VALUES_OF = {"max": graph.first_max, "min": graph.first_min}


def _spell_out_for_norms(size: fx.Node, lengths: Sequence[fx.Node | int]) -> None:
    """A dynamic `x.shape[-1:]` is a node, and a region takes only tensors and numbers."""
    for user in [u for u in size.users if graph.name(u) in ("layer_norm", "rms_norm")]:
        arguments: Any = fx.map_arg(
            (user.args, user.kwargs), lambda arg: tuple(lengths) if arg is size else arg
        )
        user.args, user.kwargs = arguments
    if not size.users:
        size.graph.erase_node(size)


def _takes_values(user: fx.Node) -> bool:
    return (user.target, user.args[1:]) in ((operator.getitem, (0,)), (getattr, ("values",)))


def _without_indices(both: fx.Node) -> None:
    """`x.max(-1).values` as one call, if nothing reads the indices."""
    users = list(both.users)
    values = [user for user in users if _takes_values(user)]
    if not values or any(user.users for user in users if user not in values):
        return
    both.op, both.target = "call_function", _VALUES_OF[graph.name(both)]
    both.meta["example_value"] = graph.value(values[0])
    for user in users:
        user.replace_all_uses_with(both)
        both.graph.erase_node(user)


def make_printable(module: fx.GraphModule) -> None:
    """FX writes a graph's code by its nodes' names, and `(-1) ** n` as `-1 ** n`."""
    module.graph.lint()  # Older versions would run a graph that names another graph's value.
    for node in module.graph.find_nodes(op="call_function", target=operator.pow):
        if str(node.args[0]).startswith("-"):
            node.target = pow
            torch_internals.regenerate(module)


def normalise(dynamo_graph: fx.Graph) -> None:
    for node in list(dynamo_graph.nodes):
        if graph.name(node) in _VALUES_OF and isinstance(graph.value(node), tuple):
            _without_indices(node)
    # After `y.relu_()`, a use of y is a use of that step.
    first_name: dict[fx.Node, fx.Node] = {}
    latest_name: dict[fx.Node, fx.Node] = {}
    for node in list(dynamo_graph.nodes):
        for arg in node.all_input_nodes:
            if (latest := latest_name.get(first_name.get(arg, arg), arg)) is not arg:
                node.replace_input_with(arg, latest)
        source = graph.subject_of(node)
        if node.target is torch.Size and isinstance(source, list | tuple):
            _spell_out_for_norms(node, source)
        elif graph.is_float_cast(node):
            dtype = graph.value(node).dtype
            node.target, node.args, node.kwargs = "to", (source, dtype), {}
            if graph.value(source).dtype == dtype:  # It returns its argument itself.
                node.replace_all_uses_with(source)
                dynamo_graph.erase_node(node)
        elif graph.writes_in_place(node) and isinstance(steps.reading(node), Node):
            first_name[node] = first_name.get(source, source)
            latest_name[first_name[node]] = node
