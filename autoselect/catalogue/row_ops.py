"""The records of the ops that work on whole rows, which are the last dimension."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from autoselect.catalogue.definition import built_in_op
from autoselect.formula.terms import Term

# What stands for an absent weight and an absent bias. Neither changes any value, not even -0.
_NO_WEIGHT, _NO_BIAS = 1.0, -0.0
_FLOAT32_EPSILON = torch.finfo(torch.float32).eps


def _along_the_last_dimension(
    input: Any, dim: Any = None, _stacklevel: Any = 3, dtype: torch.dtype | None = None
) -> tuple[Any, ...] | None:
    if type(dim) is not int or dim not in (-1, input.dim() - 1):
        return None
    dtype = _stacklevel if isinstance(_stacklevel, torch.dtype) else dtype  # As torch.softmax.
    return (input if dtype is None else input.to(dtype),)


def _torchs_softmax(x: Tensor) -> Tensor:
    return torch.softmax(x, -1)


def _torchs_log_softmax(x: Tensor) -> Tensor:
    return torch.log_softmax(x, -1)


softmax = built_in_op(
    "softmax",
    _torchs_softmax,
    lambda g, y, x: [y * (g - (g * y).apply("sum"))],
    signature=_along_the_last_dimension,
    of_rows=True,
)
log_softmax = built_in_op(
    "log_softmax",
    _torchs_log_softmax,
    lambda g, y, x: [g - y.apply("exp") * g.apply("sum")],
    signature=_along_the_last_dimension,
    of_rows=True,
)


def _is_of_rows(input: Any, normalized_shape: Sequence[int], *by_column: Any) -> bool:
    shapes = [normalized_shape, *(x.shape for x in by_column if x is not None)]
    if any(isinstance(size, float) for size in normalized_shape):
        return False
    return input.dim() > 0 and all(tuple(shape) == (input.shape[-1],) for shape in shapes)


def _tensor(argument: Any) -> Tensor | None:
    return argument if isinstance(argument, Tensor) else None


def _layer_norm_signature(
    input: Any, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5
) -> tuple[Any, ...] | None:
    if not _is_of_rows(input, normalized_shape, weight, bias) or torch.is_tensor(eps):
        return None
    return input, _NO_WEIGHT if weight is None else weight, _NO_BIAS if bias is None else bias, eps


def _torchs_layer_norm(x: Tensor, weight: Any = None, bias: Any = None, eps: Any = 1e-5) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], _tensor(weight), _tensor(bias), eps)


def _layer_norm(
    x: Tensor, weight: Any = _NO_WEIGHT, bias: Any = _NO_BIAS, eps: float = 1e-5
) -> Any:
    centred = x - x.mean(-1, keepdim=True)
    return centred * (centred.square().mean(-1, keepdim=True) + eps).rsqrt() * weight + bias


def _layer_norm_derivative(
    g: Term, y: Term, x: Term, weight: Any, bias: Any, eps: Any
) -> list[Term | None]:
    # As in the `corrected` variant. All the later means then fit in the second pass.
    exponent = x.apply("abs").apply("max").apply("log2").apply("floor")
    shrink = (47 - exponent.clamp(47, 128)).apply("exp2")
    rough, weighted = x * shrink - (x * 2.0**-32).apply("mean") * (shrink * 2.0**32), g * weight
    drift, level = rough.apply("mean"), weighted.apply("mean")
    square = (rough * rough).apply("mean")
    scale = (square - drift * drift + eps).apply("rsqrt")
    normalised = (rough - drift) * scale
    slope = ((weighted * rough).apply("mean") - drift * level) * scale
    return [scale * shrink * (weighted - level - normalised * slope), g * normalised, g, None]


layer_norm = built_in_op(
    "layer_norm",
    _torchs_layer_norm,
    _layer_norm_derivative,
    reference=_layer_norm,
    signature=_layer_norm_signature,
    optional_operands=("weight", "bias"),
    of_rows=True,
    row_slack=1e-5,  # A value near the mean cancels, and so does one near minus the bias.
)


@functools.cache
def _default_epsilon(dtype: torch.dtype) -> float:
    """For half types torch releases differ, between float32's epsilon and the type's own."""
    small = torch.full((2,), 2.0**-8, dtype=dtype, device="cpu")
    is_float32s = F.rms_norm(small, (2,))[0].item() > 0.9
    return _FLOAT32_EPSILON if is_float32s else torch.finfo(dtype).eps


def _rms_norm_signature(
    input: Any, normalized_shape: Any, weight: Any = None, eps: Any = None
) -> tuple[Any, ...] | None:
    if not _is_of_rows(input, normalized_shape, weight) or torch.is_tensor(eps):
        return None
    if eps is None:
        is_half = input.element_size() == 2
        eps = _default_epsilon(input.dtype) if is_half else _FLOAT32_EPSILON
    return input, _NO_WEIGHT if weight is None else weight, eps


def _torchs_rms_norm(x: Tensor, weight: Any = None, eps: Any = _FLOAT32_EPSILON) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], _tensor(weight), eps)


def _rms_norm(x: Tensor, weight: Any = _NO_WEIGHT, eps: float = _FLOAT32_EPSILON) -> Any:
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * weight


def _rms_norm_derivative(g: Term, y: Term, x: Term, weight: Any, eps: Any) -> list[Term | None]:
    scale, weighted = ((x * x).apply("mean") + eps).apply("rsqrt"), g * weight
    slope = (weighted * x).apply("mean") * scale
    return [scale * (weighted - x * scale * slope), g * (x * scale), None]


rms_norm = built_in_op(
    "rms_norm",
    _torchs_rms_norm,
    _rms_norm_derivative,
    reference=_rms_norm,
    signature=_rms_norm_signature,
    optional_operands=("weight",),
    of_rows=True,
)
