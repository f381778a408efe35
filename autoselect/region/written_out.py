"""Recognises an op that model code spells out, such as `x * sigmoid(x)`."""

import functools

from autoselect.catalogue import registry
from autoselect.catalogue.definition import Definition
from autoselect.core.dtypes import HALVES
from autoselect.formula import primitives, tree
from autoselect.formula.matching import match
from autoselect.formula.terms import Term
from autoselect.formula.tree import Node

_KINKS = (*primitives.EXTREMA, "lt", "le", "gt", "ge", "composite")


@functools.cache
def _patterns() -> list[tuple[Definition, Node]]:
    ops = registry.BUILT_IN.values()
    return [(op, op.formula_in_float32(name)) for op in ops for name in op.written_out]


def _before_kinks(root: Node) -> set[Node]:
    """The 16-bit values that lead to a comparison, which must see what eager's steps rounded."""
    leading: set[Node] = set()
    for node in reversed(tree.walk(root)):
        has_kink = node.value.has_kink if node.op == "site" else node.op in _KINKS
        if node in leading or has_kink:
            leading.update(node.args)
    return {node for node in leading if node.dtype in HALVES}


def recognise(root: Node, for_gradient: bool = False) -> Node:
    as_written = _before_kinks(root)

    def change(node: Node) -> Node:
        for op, pattern in () if node in as_written else _patterns():
            if not (for_gradient and op.slope_cancels) and (operands := match(pattern, node)):
                return Term(operands[0], node.dtype).site(op).node
        return node

    return tree.transform(root, change)
