"""Whether a formula is some variant of an op. Model code and users' kernels share this matcher."""

import math
from collections.abc import Iterator, Sequence

from numpy.polynomial import Polynomial

from autoselect.core.dtypes import FLOATS
from autoselect.formula import primitives, tree
from autoselect.formula.terms import primitive_of
from autoselect.formula.tree import Node

# The node that each of a pattern's inputs stands for.
Bound = dict[int, Node]

_MIRRORED = {"gt": "lt", "ge": "le"}
# Constants are typed with more digits or fewer.
_RTOL = 1e-6
_POLYNOMIAL_DEPTH = 6


def _unmarked(node: Node) -> Node:
    return node.args[0] if node.op == "scalar" else node


def _is_constant(node: Node, value: float) -> bool:
    return node.op == "const" and node.value == value


def _canonical(node: Node) -> tuple[str, tuple[Node, ...]]:
    """What it computes and from what, the same for each way of writing that."""
    op, args = primitive_of(node), tuple(map(_unmarked, node.args))
    if op == "library":
        return node.value, args
    if op in _MIRRORED:
        return _MIRRORED[op], args[::-1]
    if op == "mul" and _is_constant(args[1], -1):
        return "neg", args[:1]
    if (op == "mul" and _is_constant(args[0], -1)) or (op == "sub" and _is_constant(args[0], 0)):
        return "neg", args[1:]
    return op, args


def _polynomial(node: Node, x: Node, depth: int = _POLYNOMIAL_DEPTH) -> Polynomial | None:
    node = _unmarked(node)
    if node is x or node.op == "const":
        return Polynomial([0, 1] if node is x else [node.value])
    if node.op not in ("add", "mul", "neg", "div") or depth == 0:
        return None
    parts = [p for arg in node.args if (p := _polynomial(arg, x, depth - 1)) is not None]
    if len(parts) < len(node.args):
        return None
    if node.op == "neg":
        return -parts[0]
    if node.op == "div":
        is_constant = parts[1].degree() == 0 and parts[1].coef[0] != 0
        return parts[0] / parts[1].coef[0] if is_constant else None
    return parts[0] + parts[1] if node.op == "add" else parts[0] * parts[1]


def _is_same_polynomial(pattern: Node, node: Node, bound: Bound) -> bool:
    """As `x + 0.044715 * x**3` is `x * (1 + 0.044715 * x * x)`."""
    for position, x in bound.items():
        wanted = _polynomial(pattern, tree.argument(position, "float32"))
        found = None if wanted is None else _polynomial(node, x)
        if wanted is not None and found is not None and wanted.degree() == found.degree():
            pairs = zip(wanted.coef, found.coef, strict=True)
            return all(math.isclose(a, b, rel_tol=_RTOL) for a, b in pairs)
    return False


def _arrangements(op: str, args: Sequence[Node], regroups: bool) -> Iterator[Sequence[Node]]:
    """With `regroups`, also each other way to bracket a product of three."""
    orders = (args, args[::-1]) if op in primitives.COMMUTATIVE else (args,)
    yield from orders
    for pair, third in orders if regroups else ():
        for moved, staying in (pair.args, pair.args[::-1]) if pair.op == "mul" else ():
            regrouped = (tree.node("mul", pair.dtype, [staying, third]), _unmarked(moved))
            yield from (regrouped, regrouped[::-1])


def _match(pattern: Node, node: Node, bound: Bound) -> Bound | None:
    if pattern.op == "input":
        is_same = bound.get(pattern.value, node) is node and node.dtype in FLOATS
        return {**bound, pattern.value: node} if is_same else None
    if pattern.op == "const":
        is_close = node.op == "const" and math.isclose(pattern.value, node.value, rel_tol=_RTOL)
        return bound if is_close else None
    (wanted, parts), (op, args) = _canonical(pattern), _canonical(node)
    if wanted == op and len(parts) == len(args):
        regroups = op == "mul" and any(_canonical(part)[0] == "mul" for part in parts)
        for arrangement in _arrangements(op, args, regroups):
            found: Bound | None = bound
            for part, arg in zip(parts, arrangement, strict=True):
                found = None if found is None else _match(part, arg, found)
            if found is not None:
                return found
    return bound if _is_same_polynomial(pattern, node, bound) else None


def match(pattern: Node, node: Node) -> list[Node] | None:
    """The operands, if `node` is `pattern` of them. The pattern's inputs are float32."""
    bound = _match(pattern, node, {})
    return None if bound is None else [bound[position] for position in range(len(bound))]
