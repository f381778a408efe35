"""The rule of `verify`, for a whole model's outputs."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

FLOAT32_LIMIT = 1e-5
# A gradient has been through the model twice, and is a sum that partly cancels.
GRADIENT_LIMIT = 1e-4
# Some gradients are rounding noise alone, as is that of a bias before a normalisation.
_NEGLIGIBLE_SHARE = 1e-2


def relative_error(got: Tensor, target: Tensor, least_size: float = 0.0) -> float:
    if got.shape != target.shape:
        return math.inf
    if not (target.is_floating_point() or target.is_complex()):
        return 0.0 if torch.equal(got, target) else math.inf
    wide = torch.complex128 if target.is_complex() else torch.float64
    got, target = got.to(wide), target.to(wide)
    same = (got == target) | (got.isnan() & target.isnan())
    difference = float((got - target).masked_fill(same, 0).norm())
    size = max(float(target[target.isfinite()].norm()), least_size)
    error = difference and (difference / size if size else math.inf)
    return math.inf if math.isnan(error) else error


class Target(NamedTuple):
    """What a tensor is compared with, and how far off it may be."""

    values: Tensor
    limit: float
    least_size: float = 0.0

    def error_of(self, got: Tensor) -> float:
        return relative_error(got, self.values, self.least_size)


def gradient_targets(gradients: Sequence[Tensor], dtypes: Iterable[torch.dtype]) -> list[Target]:
    """`dtypes` are the 16-bit ones that the model computes in."""
    finite = (x[x.isfinite()].abs().double() for x in gradients)
    largest = max((float(x.square().mean().sqrt()) for x in finite if x.numel()), default=0.0)
    limit = max([GRADIENT_LIMIT, *(torch.finfo(dtype).eps for dtype in dtypes)])
    return [Target(x, limit, _NEGLIGIBLE_SHARE * largest * math.sqrt(x.numel())) for x in gradients]


def target_in_half(
    original: Target, widened: Tensor | None, dtypes: Iterable[torch.dtype]
) -> Target:
    """Twice as far from the model in float32 as the original is, or else one rounding."""
    if widened is not None and original.values.is_floating_point():
        own = relative_error(original.values, widened, original.least_size)
        if 0 < own < math.inf:
            return original._replace(values=widened, limit=max(2 * own, original.limit))
    return original._replace(limit=max(torch.finfo(dtype).eps for dtype in dtypes))
