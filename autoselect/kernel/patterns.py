"""Matching a kernel's formulas against the registered variants."""

from dataclasses import dataclass

from autoselect.catalogue.compounds import COMPOUNDS
from autoselect.catalogue.definition import Definition
from autoselect.catalogue.registry import definitions
from autoselect.formula import matching, tree
from autoselect.formula.tree import Node


@dataclass(frozen=True)
class Pattern:
    op: Definition
    variant: str
    formula: Node
    size: int


def all_patterns() -> list[Pattern]:
    """The largest first, so that `x * sigmoid(x)` is silu and not a product around sigmoid."""
    patterns = []
    # A site is gated value by value, and replaced by a function of its operands alone.
    for op in (*definitions(), *COMPOUNDS):
        if op.reduces or (op.built_in and op.parameters.defaults):
            continue
        arguments = tree.arguments(["float32"] * op.arity)
        for name in op.written_out if op in COMPOUNDS else op.variants:
            nodes = tree.walk(formula := op.formula_in_float32(name))
            if formula.args and formula.op != "call" and set(arguments) <= set(nodes):
                patterns.append(Pattern(op, name, formula, len(nodes)))
    return sorted(patterns, key=lambda pattern: -pattern.size)


def match(pattern: Pattern, node: Node) -> list[Node] | None:
    """The operands, if `node` is this variant of them."""
    operands = matching.match(pattern.formula, node)
    if operands is None or pattern.op.primitive != "div":
        return operands
    is_broadcast = operands[1].op == "index" and "None" in operands[1].value
    return operands if is_broadcast == pattern.op.by_row else None


def as_written(node: Node, operands: list[Node]) -> Node:
    """The matched formula over its operands, with its own constants and library calls."""
    if node in operands:
        return tree.argument(operands.index(node), "float32")
    return tree.node(
        node.op, node.dtype, [as_written(arg, operands) for arg in node.args], node.value
    )
