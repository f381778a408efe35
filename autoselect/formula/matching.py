"""Whether a formula is some variant of an op. Model code, kernels and identities share this."""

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


def function_of(node: Node) -> str:
    """What it computes, whether by Triton's function or by the library's."""
    return str(node.value) if node.op == "library" else primitive_of(node)


def _canonical(node: Node, is_literal: bool = False) -> tuple[str, tuple[Node, ...]]:
    """What it computes and from what, the same for each way of writing that."""
    op, args = function_of(node), tuple(map(_unmarked, node.args))
    if is_literal:
        return op, args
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


def _match_each(
    parts: Sequence[Node], args: Sequence[Node], bound: Bound, is_literal: bool
) -> Iterator[Bound]:
    if not parts:
        yield bound
        return
    for found in _match(parts[0], args[0], bound, is_literal):
        yield from _match_each(parts[1:], args[1:], found, is_literal)


def _match(pattern: Node, node: Node, bound: Bound, is_literal: bool) -> Iterator[Bound]:
    if pattern.op == "input":
        if bound.get(pattern.value, node) is node and node.dtype in FLOATS:
            yield {**bound, pattern.value: node}
        return
    if pattern.op == "const":
        rtol = 0 if is_literal else _RTOL
        if node.op == "const" and math.isclose(pattern.value, node.value, rel_tol=rtol):
            yield bound
        return
    (wanted, parts), (op, args) = _canonical(pattern, is_literal), _canonical(node, is_literal)
    if wanted == op and len(parts) == len(args):
        is_product = op == "mul" and not is_literal
        regroups = is_product and any(_canonical(part)[0] == "mul" for part in parts)
        for arrangement in _arrangements(op, args, regroups):
            yield from _match_each(parts, arrangement, bound, is_literal)
    if not is_literal and _is_same_polynomial(pattern, node, bound):
        yield bound


def matches(pattern: Node, node: Node, is_literal: bool = False) -> Iterator[list[Node]]:
    """The operands, for each way in which `node` is `pattern` of them.

    The pattern's inputs are float32. A literal match has its very steps and constants, though the
    arguments of a step that commutes may be swapped.
    """
    for bound in _match(pattern, node, {}, is_literal):
        yield [bound[position] for position in range(len(bound))]


def match(pattern: Node, node: Node) -> list[Node] | None:
    return next(matches(pattern, node), None)
