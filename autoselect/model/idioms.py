"""Recognises an op that is spelled out. Each form here has the op's values, NaN included."""

import math
from collections.abc import Iterator

from numpy.polynomial import Polynomial

from autoselect.formula import tree
from autoselect.formula.tree import Node
from autoselect.model.terms import Term

_CUBIC = math.sqrt(2 / math.pi)
# function(polynomial of x) in `0.5 x (1 + function(...))`, and the op that this makes.
_GELUS = {
    "tanh": ([0, _CUBIC, 0, _CUBIC * 0.044715], "gelu_tanh"),
    "erf": ([0, math.sqrt(0.5)], "gelu"),
}


def _function(node: Node) -> str:
    return str(node.value.name) if node.op == "site" and node.value.built_in else node.op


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
    found = _polynomial(node, x)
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
        if _function(gate) == "sigmoid" and gate.args[0] is x:
            return "silu", x
    for half, x, rest in _orders_of_three(node):
        inner = _one_plus(rest)
        if _is_constant(half, 0.5) and inner and _function(inner) in _GELUS:
            coefficients, op = _GELUS[_function(inner)]
            if _equals(inner.args[0], x, coefficients):
                return op, x
    return None


def _quotient(node: Node) -> tuple[str, Node] | None:
    top, bottom = node.args
    if _is_constant(top, 1) and _function(bottom) == "sqrt":
        return "rsqrt", bottom.args[0]
    inner = _one_plus(bottom)
    if inner and _function(inner) == "exp" and inner.args[0].op == "neg":
        x = inner.args[0].args[0]
        if top is x or _is_constant(top, 1):
            return "silu" if top is x else "sigmoid", x
    return None


def recognise(root: Node) -> Node:
    def change(node: Node) -> Node:
        function = _function(node)
        found = (
            _product(node) if function == "mul" else _quotient(node) if function == "div" else None
        )
        return Term(found[1], node.dtype).site(found[0]).node if found else node

    return tree.transform(root, change)
