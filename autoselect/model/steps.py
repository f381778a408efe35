"""Which nodes of a graph can be steps of a region, and what each computes."""

import torch
from torch import fx

from autoselect.core.dtypes import dtype_name
from autoselect.core.errors import UnsupportedError
from autoselect.formula import terms, tree
from autoselect.formula.tree import Node
from autoselect.region import decompositions, graph, references
from autoselect.region.readers.call import NotFusable, require


def operand(node: fx.Node, position: int, device: torch.device) -> Node:
    if graph.is_number(node):
        return tree.argument(position, "float32")
    fake = graph.value(node)
    require(isinstance(fake, torch.Tensor) and fake.device == device)
    return tree.argument(position, dtype_name(fake.dtype))


def reading(node: fx.Node) -> Node | NotFusable:
    """What the node computes from its own arguments, or why it cannot be a step."""
    inputs = node.all_input_nodes
    try:
        require(node.op in ("call_function", "call_method") and inputs)
        step = decompositions.read(
            node, lambda arg: operand(arg, inputs.index(arg), graph.value(node).device)
        )
        references.expanded(step)  # It refuses a user's op with no variant and no trace.
        return step
    except NotFusable as refusal:
        return refusal.with_traceback(None)
    except UnsupportedError as error:
        return NotFusable(str(error))


def is_costly(formula: Node) -> bool:
    """Whether it is more than plain arithmetic."""
    named = (node for node in tree.walk(formula) if node.op in ("site", "composite"))
    return any(not terms.is_identity(node) for node in named)


def runs_alone(step: Node) -> bool:
    return any(references.runs_alone(site.value) for site in terms.sites(step))


def does_work(node: fx.Node) -> bool:
    return not graph.is_alias(node) and not graph.is_fill(node)


def is_tracked(node: fx.Node) -> bool:
    """Whether autograd records it. A parameter still requires a gradient after an update."""
    is_new = not graph.writes_in_place(node) and not graph.is_alias(node)
    return is_new and bool(graph.value(node).requires_grad)
