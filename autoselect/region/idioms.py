"""Recognises an op that is spelled out. Each form here has the op's values, NaN included."""

import math
from collections.abc import Iterator

from numpy.polynomial import Polynomial

from autoselect.dtypes import HALVES
from autoselect.formula import primitives, tree
from autoselect.formula.tree import Node
from autoselect.region.terms import Term, function_of, unmarked

_CUBIC = math.sqrt(2 / math.pi)
_KINKS = ("relu", *primitives.EXTREMA)
# function(polynomial of x) in `0.5 x (1 + function(...))`, and the op that this makes.
_GELUS = {
    "tanh": ([0, _CUBIC, 0, _CUBIC * 0.044715], "gelu_tanh"),
    "erf": ([0, math.sqrt(0.5)], "gelu"),
}


def _is_constant(node: Node, value: float) -> bool:
    return node.op == "const" and node.value == value


def _one_plus(node: Node) -> Node | None:
    pairs = (node.args, node.args[::-1]) if node.op == "add" else ()
    return next((other for one, other in pairs if _is_constant(one, 1)), None)


def _polynomial(node: Node, x: Node) -> Polynomial | None:
    if node is x or node.op == "const":
        return Polynomial([0, 1] if node is x else [node.value])
    if node.op not in ("add", "mul", "neg", "div") or len(tree.walk(node)) - len(tree.walk(x)) > 16:
        return None
    parts = [part for arg in node.args if (part := _polynomial(arg, x)) is not None]
    if len(parts) < len(node.args):
        return None
    if node.op == "div":
        return (
            parts[0] / parts[1].coef[0]
            if node.args[1].op == "const" and node.args[1].value
            else None
        )
    return (
        -parts[0]
        if node.op == "neg"
        else parts[0] + parts[1]
        if node.op == "add"
        else parts[0] * parts[1]
    )


def _equals(node: Node, x: Node, coefficients: list[float]) -> bool:
    found = _polynomial(unmarked(node), unmarked(x))
    return (
        found is not None
        and len(found.coef) == len(coefficients)
        and all(
            math.isclose(a, b, rel_tol=1e-6) for a, b in zip(found.coef, coefficients, strict=True)
        )
    )


def _orders_of_three(node: Node) -> Iterator[tuple[Node, Node, Node]]:
    """Every way to read a node as a product of three."""
    for pair, third in (node.args, node.args[::-1]):
        if pair.op == "mul":
            for a, b in (pair.args, pair.args[::-1]):
                yield from ((a, b, third), (a, third, b), (third, a, b))


def _product(node: Node) -> tuple[str, Node] | None:
    for x, gate in (node.args, node.args[::-1]):
        if function_of(gate) == "sigmoid" and gate.args[0] is x:
            return "silu", x
    for half, x, rest in _orders_of_three(node):
        inner = _one_plus(rest)
        if _is_constant(half, 0.5) and inner and function_of(inner) in _GELUS:
            coefficients, op = _GELUS[function_of(inner)]
            if _equals(inner.args[0], x, coefficients):
                return op, x
    return None


def _quotient(node: Node) -> tuple[str, Node] | None:
    top, bottom = node.args
    if _is_constant(top, 1) and function_of(bottom) == "sqrt":
        return "rsqrt", bottom.args[0]
    inner = _one_plus(bottom)
    if inner and function_of(inner) == "exp" and inner.args[0].op == "neg":
        x = inner.args[0].args[0]
        if top is x or _is_constant(top, 1):
            return "silu" if top is x else "sigmoid", x
    return None


def _before_kinks(root: Node) -> set[Node]:
    """The 16-bit values that lead to a comparison, which must see what eager's steps rounded."""
    leading: set[Node] = set()
    for node in reversed(tree.walk(root)):
        if node in leading or function_of(node) in _KINKS:
            leading.update(node.args)
    return {node for node in leading if node.dtype in HALVES}


def recognise(root: Node) -> Node:
    as_written = _before_kinks(root)

    def change(node: Node) -> Node:
        function = None if node in as_written else function_of(node)
        found = (
            _product(node) if function == "mul" else _quotient(node) if function == "div" else None
        )
        return Term(found[1], node.dtype).site(found[0]).node if found else node

    return tree.transform(root, change)
