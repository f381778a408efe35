"""The built-in ops, each with its reference, derivative and slack. Each is called like torch's."""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from autoselect.catalogue.definition import Backward, Definition, Function
from autoselect.op.built_in import BinaryOp, RowOp, UnaryOp

__all__ = [
    "abs",
    "div",
    "exp",
    "exp2",
    "gelu",
    "gelu_tanh",
    "log",
    "log2",
    "maximum",
    "minimum",
    "normalise",
    "relu",
    "rsqrt",
    "sigmoid",
    "silu",
    "sqrt",
    "tanh",
]

_aten = torch.ops.aten
_LN2 = math.log(2)
# Formulations built on 1 + tanh or 1 + erf cancel, as torch's own do.
_CANCELLATION_ATOL = 1e-6


def _of_result(name: str, function: Function, backward: Function, atol: float = 0.0) -> UnaryOp:
    """An op whose derivative is best written in terms of its result."""
    return UnaryOp(
        Definition(name, function, function, lambda g, y: [backward(g, y)], True, atol=atol)
    )


def _of_input(
    name: str,
    function: Function,
    backward: Function,
    reference: Function | None = None,
    atol: float = 0.0,
) -> UnaryOp:
    return UnaryOp(
        Definition(name, function, reference or function, lambda g, x: [backward(g, x)], atol=atol)
    )


def _gelu_tanh(x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")


# torch's float64 gelu cancels below -7, so the references are written not to.
def _gelu_reference(x: Tensor) -> Tensor:
    return 0.5 * x * torch.erfc(-x / math.sqrt(2))


def _gelu_tanh_reference(x: Tensor) -> Tensor:
    return x * torch.sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))


def _silu_backward(grad: Tensor, x: Tensor) -> Any:
    if not torch.is_grad_enabled():
        return _aten.silu_backward(grad, x)  # Faster, but it has no derivative of its own.
    gate = torch.sigmoid(x)
    return grad * gate * (1 + x * (1 - gate))


def _quotient(name: str) -> Definition:
    def has_extreme_divisor(x: Any, y: Any) -> Any:
        size = np.abs(y)
        return (size > 0) & (size < math.inf) & ((size < 2.0**-126) | (size > 2.0**126))

    def backward(grad: Tensor, x: Tensor, y: Tensor) -> list[Tensor]:
        return [grad / y, -grad * (x / y / y)]

    return Definition(name, torch.div, torch.div, backward, is_exempt=has_extreme_divisor)


def _extremum_backward(loses: Function) -> Backward:
    def backward(grad: Tensor, x: Tensor, y: Tensor) -> list[Tensor]:
        share = torch.where(x == y, grad / 2, grad)
        return [share.masked_fill(loses(x, y), 0), share.masked_fill(loses(y, x), 0)]

    return backward


exp = _of_result("exp", torch.exp, lambda g, y: g * y)
exp2 = _of_result("exp2", torch.exp2, lambda g, y: g * y * _LN2)
relu = _of_result("relu", torch.relu, lambda g, y: _aten.threshold_backward(g, y, 0))
sigmoid = _of_result("sigmoid", torch.sigmoid, lambda g, y: _aten.sigmoid_backward(g, y))
tanh = _of_result("tanh", torch.tanh, lambda g, y: _aten.tanh_backward(g, y), _CANCELLATION_ATOL)
sqrt = _of_result("sqrt", torch.sqrt, lambda g, y: g / (2 * y))
rsqrt = _of_result("rsqrt", torch.rsqrt, lambda g, y: -0.5 * g * y**3)
# People rely on its sign, as in `exp(-1 / abs(x))`, which -0 would turn from 0 into inf.
abs = UnaryOp(Definition("abs", torch.abs, torch.abs, lambda g, x: [g * x.sgn()], signs_zero=True))
log = _of_input("log", torch.log, lambda g, x: g / x)
log2 = _of_input("log2", torch.log2, lambda g, x: g / (x * _LN2))
silu = _of_input("silu", F.silu, _silu_backward)
gelu = _of_input(
    "gelu", F.gelu, lambda g, x: _aten.gelu_backward(g, x), _gelu_reference, _CANCELLATION_ATOL
)
gelu_tanh = _of_input(
    "gelu_tanh",
    _gelu_tanh,
    lambda g, x: _aten.gelu_backward(g, x, approximate="tanh"),
    _gelu_tanh_reference,
    _CANCELLATION_ATOL,
)
# torch_npu's gelu is the tanh form whatever `approximate` says, and the two differ by up to 5e-4.
gelu._definition.lookalike = gelu_tanh._definition
div = BinaryOp(_quotient("div"))
normalise = RowOp(_quotient("normalise"))
minimum = BinaryOp(
    Definition("minimum", torch.minimum, torch.minimum, _extremum_backward(torch.gt))
)
maximum = BinaryOp(
    Definition("maximum", torch.maximum, torch.maximum, _extremum_backward(torch.lt))
)
