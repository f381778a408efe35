"""The records of the built-in ops that work value by value."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from autoselect.catalogue.definition import Definition, built_in_op, with_numbers
from autoselect.formula.primitives import PRIMITIVES, flat
from autoselect.formula.terms import Term

_SQRT_2_OVER_PI = math.sqrt(2 / math.pi)


def _primitive(name: str, *other_aliases: str, **more: Any) -> Definition:
    """An op that is also a primitive, and so has its derivative."""
    function, derivative = getattr(torch, name), PRIMITIVES[name].derivative
    aliases = (name, *other_aliases)
    return built_in_op(name, function, derivative, aliases=aliases, primitive=name, **more)


exp = _primitive("exp")
exp2 = _primitive("exp2")
log = _primitive("log")
log2 = _primitive("log2")
log10 = built_in_op("log10", torch.log10, lambda g, y, x: [g / (x * math.log(10))])
erf = _primitive("erf")
sqrt = _primitive("sqrt")
rsqrt = _primitive("rsqrt", written_out=("inverse_sqrt",))
sigmoid = _primitive("sigmoid", "expit", written_out=("reciprocal",), slope_cancels=True)
# People rely on its sign, as in `exp(-1 / abs(x))`, which -0 would turn from 0 into inf.
abs = _primitive("abs", "absolute", signs_zero=True)

cos: Definition
sin = built_in_op("sin", torch.sin, lambda g, y, x: [g * x.site(cos)])
cos = built_in_op("cos", torch.cos, lambda g, y, x: [-g * x.site(sin)])


def _rounding(name: str, *other_aliases: str) -> Definition:
    more = {"aliases": (name, *other_aliases), "jumps": True, "signs_zero": True}
    return built_in_op(name, getattr(torch, name), flat, **more)


floor = _rounding("floor")
ceil = _rounding("ceil")
trunc = _rounding("trunc", "fix")
round = _rounding("round")

relu = built_in_op("relu", torch.relu, lambda g, y, x: [(y <= 0).where(0, g)], has_kink=True)

tanh = built_in_op("tanh", torch.tanh, lambda g, y, x: [g * (1 - y * y)], primitive="tanh")


log1p = built_in_op("log1p", torch.log1p, lambda g, y, x: [g / (x + 1)])

expm1 = built_in_op("expm1", torch.expm1, lambda g, y, x: [g * (y + 1)])


def _softplus(x: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    return torch.where(x * beta > threshold, x, -F.logsigmoid(-x * beta) / beta)


def _softplus_derivative(g: Term, y: Term, x: Term, beta: Any, threshold: Any) -> list[Term | None]:
    return [(x * beta > threshold).where(g, g * (x * beta).apply("sigmoid")), None, None]


softplus = built_in_op(
    "softplus",
    F.softplus,
    _softplus_derivative,
    reference=_softplus,
    signature=lambda input, beta=1.0, threshold=20.0: with_numbers(input, beta, threshold),
    has_kink=True,
)


elu = built_in_op(
    "elu",
    F.elu,
    lambda g, y, x, alpha: [(x > 0).where(g, g * alpha * x.apply("exp")), None],
    reference=lambda x, alpha=1.0: torch.where(x > 0, x, alpha * torch.expm1(x)),
    signature=lambda input, alpha=1.0: with_numbers(input, alpha),
    has_kink=True,
)


def _mish_derivative(g: Term, y: Term, x: Term) -> list[Term]:
    e = x.step("minimum_nan", x, 20).apply("exp")  # As in the `clamped_ratio` variant.
    n = e * (e + 2)
    gate = n / (n + 2)
    return [g * (gate + x * (e / (1 + e)) * (1 - gate * gate))]


mish = built_in_op("mish", F.mish, _mish_derivative)


def _silu_derivative(g: Term, y: Term, x: Term) -> list[Term]:
    gate = x.apply("sigmoid")
    return [g * gate * (1 + x * (1 - gate))]


silu = built_in_op("silu", F.silu, _silu_derivative, written_out=("times_sigmoid", "quotient"))


def _torchs_gelu_tanh(x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")


def _gelu_tanh_derivative(g: Term, y: Term, x: Term) -> list[Term]:
    # The slope is exactly 0 or 1 beyond 12, and x^3 would overflow further out.
    c = x.clamp(-12, 12)
    linear, cubic = 2 * _SQRT_2_OVER_PI, 2 * _SQRT_2_OVER_PI * 0.044715
    gate = (c * (linear + c * c * cubic)).apply("sigmoid")
    return [g * (gate + gate * (1 - gate) * x * (linear + c * c * (3 * cubic)))]


def _gelu_derivative(g: Term, y: Term, x: Term) -> list[Term]:
    density = (x * x * -0.5).apply("exp") * (1 / math.sqrt(2 * math.pi))
    return [g * (0.5 * (1 + (x * math.sqrt(0.5)).apply("erf")) + x * density)]


# torch's float64 gelu cancels below -7, so these references are written not to.
gelu_tanh = built_in_op(
    "gelu_tanh",
    _torchs_gelu_tanh,
    _gelu_tanh_derivative,
    reference=lambda x: x * torch.sigmoid(2 * _SQRT_2_OVER_PI * (x + 0.044715 * x**3)),
    aliases=("gelu",),
    signature=lambda input, approximate="none": (input,) if approximate == "tanh" else None,
    written_out=("library",),
)
gelu = built_in_op(
    "gelu",
    F.gelu,
    _gelu_derivative,
    reference=lambda x: 0.5 * x * torch.erfc(-x / math.sqrt(2)),
    signature=lambda input, approximate="none": (input,) if approximate == "none" else None,
    written_out=("error_function",),
    # torch_npu's is the tanh form whatever `approximate` says. The two differ by up to 5e-4.
    lookalike=gelu_tanh,
)


def _quotient(name: str, by_row: bool) -> Definition:
    """Model code reaches these through its divisions, whose shapes decide between the two."""
    return built_in_op(
        name,
        torch.div,
        PRIMITIVES["div"].derivative,
        primitive="div",
        by_row=by_row,
        may_be_inexact=by_row,  # A product with the reciprocal is what normalise is for.
        aliases=(),
    )


div = _quotient("div", by_row=False)
normalise = _quotient("normalise", by_row=True)


def _extremum(name: str, short_name: str, loses: str) -> Definition:
    def derivative(g: Term, y: Term, a: Term, b: Term) -> list[Term]:
        share = a.compare("eq", b).where(g * 0.5, g)
        return [a.compare(loses, b).where(0, share), b.compare(loses, a).where(0, share)]

    def signature(input: Any, other: Any) -> tuple[Any, ...] | None:
        return (input, other) if torch.is_tensor(other) else None  # `x.max(1)` is a reduction.

    calls = {"aliases": (name, short_name), "signature": signature}
    return built_in_op(name, getattr(torch, name), derivative, has_kink=True, **calls)


minimum = _extremum("minimum", "min", loses="gt")
maximum = _extremum("maximum", "max", loses="lt")
