"""The built-in ops, one record each. Each is called like torch's.

>>> import torch
>>> from autoselect import ops
>>> ops.softmax(torch.tensor([[0.0, 1.0, -torch.inf]]), dim=-1)
tensor([[0.2689, 0.7311, 0.0000]])
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from autoselect.catalogue import row_ops
from autoselect.catalogue.definition import Definition, with_numbers
from autoselect.formula.primitives import PRIMITIVES
from autoselect.formula.terms import Term
from autoselect.op.built_in import BinaryOp, ByRowOp, OpWithDefaults, OpWithParameters, UnaryOp

__all__ = [
    "abs",
    "div",
    "elu",
    "erf",
    "exp",
    "exp2",
    "expm1",
    "gelu",
    "gelu_tanh",
    "layer_norm",
    "log",
    "log1p",
    "log2",
    "log_softmax",
    "maximum",
    "minimum",
    "mish",
    "normalise",
    "relu",
    "rms_norm",
    "rsqrt",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "sqrt",
    "tanh",
]

_SQRT_2_OVER_PI = math.sqrt(2 / math.pi)


def _primitive(name: str, *other_spellings: str, **more: Any) -> UnaryOp:
    """An op that is also a primitive, and so has its derivative."""
    function, derivative = getattr(torch, name), PRIMITIVES[name].derivative
    spellings = (name, *other_spellings)
    return UnaryOp(
        Definition(name, function, function, derivative, spellings, primitive=name, **more)
    )


exp = _primitive("exp")
exp2 = _primitive("exp2")
log = _primitive("log")
log2 = _primitive("log2")
erf = _primitive("erf")
sqrt = _primitive("sqrt")
rsqrt = _primitive("rsqrt", written_out=("inverse_sqrt",))
sigmoid = _primitive("sigmoid", "expit", written_out=("reciprocal",), slope_cancels=True)
# People rely on its sign, as in `exp(-1 / abs(x))`, which -0 would turn from 0 into inf.
abs = _primitive("abs", "absolute", signs_zero=True)

relu = UnaryOp(
    Definition(
        "relu",
        torch.relu,
        reference=torch.relu,
        derivative=lambda g, y, x: [(y <= 0).where(0, g)],
        spellings=("relu",),
        has_kink=True,
    )
)

tanh = UnaryOp(
    Definition(
        "tanh",
        torch.tanh,
        reference=torch.tanh,
        derivative=lambda g, y, x: [g * (1 - y * y)],
        spellings=("tanh",),
        primitive="tanh",
    )
)


log1p = UnaryOp(
    Definition(
        "log1p",
        torch.log1p,
        reference=torch.log1p,
        derivative=lambda g, y, x: [g / (x + 1)],
        spellings=("log1p",),
    )
)

expm1 = UnaryOp(
    Definition(
        "expm1",
        torch.expm1,
        reference=torch.expm1,
        derivative=lambda g, y, x: [g * (y + 1)],
        spellings=("expm1",),
    )
)


def _softplus(x: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    return torch.where(x * beta > threshold, x, -F.logsigmoid(-x * beta) / beta)


def _softplus_derivative(g: Term, y: Term, x: Term, beta: Any, threshold: Any) -> list[Term | None]:
    return [(x * beta > threshold).where(g, g * (x * beta).apply("sigmoid")), None, None]


softplus = OpWithDefaults(
    Definition(
        "softplus",
        F.softplus,
        reference=_softplus,
        derivative=_softplus_derivative,
        spellings=("softplus",),
        signature=lambda input, beta=1.0, threshold=20.0: with_numbers(input, beta, threshold),
        has_kink=True,
    ),
    F.softplus,
)


elu = OpWithDefaults(
    Definition(
        "elu",
        F.elu,
        reference=lambda x, alpha=1.0: torch.where(x > 0, x, alpha * torch.expm1(x)),
        derivative=lambda g, y, x, alpha: [(x > 0).where(g, g * alpha * x.apply("exp")), None],
        spellings=("elu",),
        signature=lambda input, alpha=1.0: with_numbers(input, alpha),
        has_kink=True,
    ),
    F.elu,
)


def _mish_derivative(g: Term, y: Term, x: Term) -> list[Term]:
    e = x.step("minimum_nan", x, 20).apply("exp")  # As in the `clamped_ratio` variant.
    n = e * (e + 2)
    gate = n / (n + 2)
    return [g * (gate + x * (e / (1 + e)) * (1 - gate * gate))]


mish = UnaryOp(
    Definition("mish", F.mish, reference=F.mish, derivative=_mish_derivative, spellings=("mish",))
)


def _silu_derivative(g: Term, y: Term, x: Term) -> list[Term]:
    gate = x.apply("sigmoid")
    return [g * gate * (1 + x * (1 - gate))]


silu = UnaryOp(
    Definition(
        "silu",
        F.silu,
        reference=F.silu,
        derivative=_silu_derivative,
        spellings=("silu",),
        written_out=("times_sigmoid", "quotient"),
    )
)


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
gelu_tanh = UnaryOp(
    Definition(
        "gelu_tanh",
        _torchs_gelu_tanh,
        reference=lambda x: x * torch.sigmoid(2 * _SQRT_2_OVER_PI * (x + 0.044715 * x**3)),
        derivative=_gelu_tanh_derivative,
        spellings=("gelu",),
        signature=lambda input, approximate="none": (input,) if approximate == "tanh" else None,
        written_out=("library",),
    )
)
gelu = UnaryOp(
    Definition(
        "gelu",
        F.gelu,
        reference=lambda x: 0.5 * x * torch.erfc(-x / math.sqrt(2)),
        derivative=_gelu_derivative,
        spellings=("gelu",),
        signature=lambda input, approximate="none": (input,) if approximate == "none" else None,
        written_out=("error_function",),
        # torch_npu's is the tanh form whatever `approximate` says. The two differ by up to 5e-4.
        lookalike=gelu_tanh._definition,
    )
)


def _quotient(name: str, by_row: bool) -> Definition:
    """Model code reaches these through its divisions, whose shapes decide between the two."""
    return Definition(
        name,
        torch.div,
        reference=torch.div,
        derivative=PRIMITIVES["div"].derivative,
        primitive="div",
        by_row=by_row,
        may_be_inexact=by_row,  # A product with the reciprocal is what normalise is for.
    )


div = BinaryOp(_quotient("div", by_row=False))
normalise = ByRowOp(_quotient("normalise", by_row=True))


def _extremum(name: str, short_name: str, loses: str) -> BinaryOp:
    def derivative(g: Term, y: Term, a: Term, b: Term) -> list[Term]:
        share = a.compare("eq", b).where(g * 0.5, g)
        return [a.compare(loses, b).where(0, share), b.compare(loses, a).where(0, share)]

    def signature(input: Any, other: Any) -> tuple[Any, ...] | None:
        return (input, other) if torch.is_tensor(other) else None  # `x.max(1)` is a reduction.

    function, spellings = getattr(torch, name), (name, short_name)
    return BinaryOp(
        Definition(name, function, function, derivative, spellings, signature, has_kink=True)
    )


minimum = _extremum("minimum", "min", loses="gt")
maximum = _extremum("maximum", "max", loses="lt")

softmax = OpWithParameters(row_ops.SOFTMAX, F.softmax)
log_softmax = OpWithParameters(row_ops.LOG_SOFTMAX, F.log_softmax)
layer_norm = OpWithParameters(row_ops.LAYER_NORM, F.layer_norm)
rms_norm = OpWithParameters(row_ops.RMS_NORM, F.rms_norm)
