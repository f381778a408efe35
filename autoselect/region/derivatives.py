"""The gradient of a region, from the derivatives of its ops and never from a variant."""

import math
from collections.abc import Callable, Sequence

from autoselect.errors import UnsupportedError
from autoselect.formula import primitives, tree
from autoselect.formula.tree import Node
from autoselect.region.terms import BOTH_BOUNDS, Term

_CUBIC = math.sqrt(2 / math.pi)


def _silu(g: Term, y: Term, x: Term) -> list[Term]:
    gate = x.apply("sigmoid")
    return [g * gate * (1 + x * (1 - gate))]


def _gelu(g: Term, y: Term, x: Term) -> list[Term]:
    density = (x * x * -0.5).apply("exp") * (1 / math.sqrt(2 * math.pi))
    return [g * (0.5 * (1 + (x * math.sqrt(0.5)).apply("erf")) + x * density)]


def _gelu_tanh(g: Term, y: Term, x: Term) -> list[Term]:
    # The slope is exactly 0 or 1 beyond 12, and x^3 would overflow further out.
    c = x.step("minimum_nan", x.step("maximum_nan", x, -12), 12)
    gate = (c * (2 * _CUBIC + c * c * (2 * _CUBIC * 0.044715))).apply("sigmoid")
    return [g * (gate + gate * (1 - gate) * x * (2 * _CUBIC + c * c * (6 * _CUBIC * 0.044715)))]


def _extremum(loses: str) -> Callable[..., list[Term]]:
    def rule(g: Term, y: Term, a: Term, b: Term) -> list[Term]:
        share = a.compare("eq", b).where(g * 0.5, g)
        return [a.compare(loses, b).where(0, share), b.compare(loses, a).where(0, share)]

    return rule


def _clamp_between(g: Term, y: Term, x: Term, low: Term, high: Term) -> list[Term]:
    return [
        x.compare("ge", low).where(x.compare("le", high).where(g, 0), 0),
        x.compare("lt", low).where(low.compare("lt", high).where(g, 0), 0),
        x.compare("gt", high).where(g, high.compare("lt", low).where(g, 0)),
    ]


# Each is called with the gradient of the result, the result, and the arguments.
_RULES: dict[str, Callable[..., Sequence[Term | None]]] = {
    **{name: p.derivative for name, p in primitives.PRIMITIVES.items() if p.derivative},
    "normalise": lambda g, y, a, b: [g / b, -g * (y / b)],
    "scalar": lambda g, y, x: [g],
    "maximum": _extremum("lt"),
    "minimum": _extremum("gt"),
    "relu": lambda g, y, x: [x.compare("le", 0).where(0, g)],
    "tanh": lambda g, y, x: [g * (1 - y * y)],
    "silu": _silu,
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
}


def gradients(region: Node, grad: Node, wanted: Sequence[Node]) -> list[Node]:
    """One formula for each wanted input, at the shape of the result.

    Summing over a broadcast is linear, so it waits: until a row's sum, or else for autograd.
    """
    adjoints = {region: Term(grad, "float32")}
    for node in reversed(tree.walk(region)):
        if node not in adjoints or not node.args or node.dtype == "bool":
            continue
        if node.op == "site" and not node.value.built_in:
            raise UnsupportedError(f"the gradient of {node.value.name} is left to autograd")
        rule = _RULES[node.value.name if node.op == "site" else node.op]
        args = node.args
        if node.value == BOTH_BOUNDS:
            rule, args = _clamp_between, (*args[0].args, args[1])
        parts = rule(adjoints[node], *(Term(n, "float32") for n in (node, *args)))
        for arg, part in zip(args, parts, strict=True):
            if part is not None:
                adjoints[arg] = adjoints[arg] + part if arg in adjoints else part
    if not all(operand in adjoints for operand in wanted):
        raise UnsupportedError("an operand that needs a gradient is only compared")
    return [adjoints[operand].node for operand in wanted]
