"""With `dynamic=True`, Dynamo makes even `math.pi` an input, which would hide GPT-2's gelu."""

import re
from typing import Any

import torch
from torch import fx

from autoselect.core import torch_internals
from autoselect.region import graph

_OF_MATH = re.compile(r"G\[.*\bmath('\])?\.(pi|e|tau)\b")


def write_in(dynamo_graph: fx.Graph) -> None:
    """Each number that depends on such constants alone takes the place of its node."""
    inputs = (node for node in dynamo_graph.nodes if node.op == "placeholder")
    fixed = {node for node in inputs if _OF_MATH.search(torch_internals.source_of(node))}
    numbers: dict[fx.Node, Any] = {}
    for node in dynamo_graph.nodes:
        # Once a compiler has had a number specialised, the first step on it has no input.
        is_fixed = bool(graph.name(node)) and fixed.issuperset(node.all_input_nodes)
        symbol = graph.value(node)
        hint = torch_internals.value_when_traced(symbol)
        if is_fixed and isinstance(symbol, torch.SymFloat) and hint is not None:
            fixed.add(node)
            numbers[node] = hint
        elif numbers and isinstance(symbol, torch.Tensor):
            node.args = fx.map_arg(node.args, lambda given: numbers.get(given, given))
    for node in reversed(numbers):
        if not node.users:
            dynamo_graph.erase_node(node)
