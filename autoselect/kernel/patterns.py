"""Matching a kernel's formulas against the registered variants."""

import math
from dataclasses import dataclass

from autoselect.catalogue.definition import Definition
from autoselect.catalogue.registry import definitions
from autoselect.formula import primitives, tree
from autoselect.formula.tree import Node

_MIRRORED = {"gt": "lt", "ge": "le"}


@dataclass(frozen=True)
class Pattern:
    op: Definition
    variant: str
    formula: Node
    size: int


def all_patterns() -> list[Pattern]:
    """The largest first, so that `x * sigmoid(x)` is silu and not a product around sigmoid."""
    patterns = []
    for op in definitions():
        arguments = tuple(tree.argument(k, "float32") for k in range(op.arity or 0))
        for name, jit in op.variants.items():
            nodes = tree.walk(formula := op.read(jit, arguments))
            if formula.args and formula.op != "call" and set(arguments) <= set(nodes):
                patterns.append(Pattern(op, name, formula, len(nodes)))
    return sorted(patterns, key=lambda pattern: -pattern.size)


def _canonical(node: Node) -> tuple[str, tuple[Node, ...]]:
    op, args = node.op, node.args
    if op == "library":
        return node.value, args
    if op in _MIRRORED:
        return _MIRRORED[op], args[::-1]
    for constant, other in (args, args[::-1]) if op == "mul" else (args,) if op == "sub" else ():
        if constant.op == "const" and constant.value == (-1 if op == "mul" else 0):
            return "neg", (other,)
    return op, args


def _match(pattern: Node, node: Node, bound: dict[int, Node]) -> dict[int, Node] | None:
    if pattern.op == "input":
        same = bound.get(pattern.value, node) is node and node.dtype == "float32"
        return {**bound, pattern.value: node} if same else None
    if pattern.op == "const":
        close = node.op == "const" and math.isclose(pattern.value, node.value, rel_tol=1e-6)
        return bound if close else None
    (wanted, parts), (op, args) = _canonical(pattern), _canonical(node)
    if wanted != op or len(parts) != len(args):
        return None
    for order in (args, args[::-1]) if op in primitives.COMMUTATIVE else (args,):
        found: dict[int, Node] | None = bound
        for part, arg in zip(parts, order, strict=True):
            found = None if found is None else _match(part, arg, found)
        if found is not None:
            return found
    return None


def match(pattern: Pattern, node: Node) -> list[Node] | None:
    """The operands, if `node` is this variant of them."""
    bound = _match(pattern.formula, node, {})
    if bound is None:
        return None
    operands = [bound[position] for position in range(len(bound))]
    if pattern.op.built_in and pattern.op.name in ("div", "normalise"):
        per_row = operands[1].op == "index" and operands[1].value.endswith("None")
        if per_row != (pattern.op.name == "normalise"):
            return None
    return operands


def as_written(node: Node, operands: list[Node]) -> Node:
    """The matched formula over its operands, with its own constants and library calls."""
    if node in operands:
        return tree.argument(operands.index(node), "float32")
    return tree.node(
        node.op, node.dtype, [as_written(arg, operands) for arg in node.args], node.value
    )
