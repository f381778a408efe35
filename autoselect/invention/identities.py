"""The identities that forms are derived by. Each holds for real numbers, and some fail in floats.

So no form is trusted for being derived: it faces the gate as a written one does.
"""

import functools
import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from autoselect.backends.instructions import InstructionSet
from autoselect.formula import tree
from autoselect.formula.matching import function_of
from autoselect.formula.tree import Node

exp, exp2, log, log2, sqrt, rsqrt, sigmoid = (
    partial(tree.apply, name) for name in ("exp", "exp2", "log", "log2", "sqrt", "rsqrt", "sigmoid")
)
rcp_approx, lg2_approx, tanh_approx = (
    partial(tree.apply, name) for name in ("rcp_approx", "lg2_approx", "tanh_approx")
)
tanh = partial(tree.apply, "library", value="tanh")
LN2, LOG2E = math.log(2), math.log2(math.e)
x, y, z = tree.arguments(["float32"] * 3)

#: Each left side may become the right side.
IDENTITIES = (
    # The base of an exponential or a logarithm.
    (exp(x), exp2(x * LOG2E)),
    (exp2(x), exp(x * LN2)),
    (log(x), log2(x) * LN2),
    (log2(x), log(x) * LOG2E),
    # Between sigmoid, tanh and exp.
    (sigmoid(x), 1 / (1 + exp(-x))),
    (sigmoid(x), tanh(x * 0.5) * 0.5 + 0.5),
    (tanh(x), 1 - 2 / (exp(2 * x) + 1)),
    (1 + tanh(x), 2 / (1 + exp(-2 * x))),
    (exp(x) / (1 + exp(x)), sigmoid(x)),
    # Fewer functions, and a product for a division or a subtraction.
    (exp(x) * exp(y), exp(x + y)),
    (exp(x) / exp(y), exp(x - y)),
    (x / exp(y), x * exp(-y)),
    (x / sqrt(y), x * rsqrt(y)),
    (x * rsqrt(y), x / sqrt(y)),
    (x / y, x * (1 / y)),
    (x - y, x + -y),
    (x + -y, x - y),
    # Regrouping, which brings together the factors that are the same for many elements.
    (x * y * z, x * (y * z)),
    (x * y / z, x * (y / z)),
    (x / y * z, x * (z / y)),
    (x / y * z, x * z / y),
    (x / y / z, x / (y * z)),
    ((x + y) * z, x * z + y * z),
    (x * z + y * z, (x + y) * z),
    (x * y + x, x * (y + 1)),
    # Hardware forms. The reciprocal of a quarter is not flushed where that of the whole would be.
    (x / y, x * rcp_approx(y)),
    (x / y, x * (rcp_approx(y * 0.25) * 0.25)),
    (log(x), lg2_approx(x) * LN2),
    (log2(x), lg2_approx(x)),
    (tanh(x), tanh_approx(x)),
    (sigmoid(x), tanh_approx(x * 0.5) * 0.5 + 0.5),
)
#: For a compiler that would see through the plain reciprocal.
_HIDDEN_RECIPROCAL = (x / y, x * (0.5 / (y * 0.5)))

_ARITHMETIC: dict[str, Callable[[float, float], Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
}


def _constant(value: float) -> Node:
    return tree.node("const", "float32", value=float(value))


def _times(node: Node, factor: float) -> Node:
    first, last = (node.args[0], node.args[-1]) if node.args else (node, node)
    if node.op == "mul" and last.op == "const":
        return _times(first, last.value * factor)
    if node.op == "div" and first.op == "const":
        return _constant(first.value * factor) / last
    if node.op == "const":
        return _constant(node.value * factor)
    return node if factor == 1 else node * float(factor)


def fold(node: Node) -> Node:
    """Folds constants into one step whose arguments are folded. A negation becomes a product.

    Sums of constants stay apart, since adding and taking back a large one is a way to round.
    """
    if node.dtype != "float32":
        return node
    if node.op == "const":
        return _constant(node.value)
    if node.op == "neg":
        return _times(node.args[0], -1)
    if node.op == "cast" and node.args[0].dtype == "float32":
        return node.args[0]
    if node.op not in _ARITHMETIC:
        return node
    first, second = node.args
    if first.op == "const" and node.op in ("add", "mul"):
        first, second = second, first
    if second.op != "const" or (node.op == "div" and second.value == 0):
        return node
    if first.op == "const":
        return _constant(_ARITHMETIC[node.op](first.value, second.value))
    if node.op == "mul":
        return _times(first, second.value)
    return node if node.op == "div" else first + second.value * (1 if node.op == "add" else -1)


def folded(formula: Node) -> Node:
    return tree.transform(formula, fold)


@functools.cache
def identities_for(instructions: InstructionSet) -> dict[str, list[tuple[Node, Node]]]:
    """Those that it can compute, by the last step of their left side."""
    found: dict[str, list[tuple[Node, Node]]] = {}
    for left, right in (*IDENTITIES, *[_HIDDEN_RECIPROCAL] * instructions.undoes_reciprocals):
        if all(instructions.has(node.op) for node in tree.walk(right)):
            found.setdefault(function_of(left), []).append((folded(left), right))
    return found
