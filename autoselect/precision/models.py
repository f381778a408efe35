"""The rule of `verify`, for a whole model's outputs."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

FLOAT32_LIMIT = 1e-5


def relative_error(got: Tensor, target: Tensor) -> float:
    if got.shape != target.shape:
        return math.inf
    if not (target.is_floating_point() or target.is_complex()):
        return 0.0 if torch.equal(got, target) else math.inf
    wide = torch.complex128 if target.is_complex() else torch.float64
    got, target = got.to(wide), target.to(wide)
    same = (got == target) | (got.isnan() & target.isnan())
    difference = float((got - target).masked_fill(same, 0).norm())
    size = float(target[target.isfinite()].norm())
    error = difference and (difference / size if size else math.inf)
    return math.inf if math.isnan(error) else error


def target_in_half(
    original: Tensor, widened: Tensor | None, dtypes: Iterable[torch.dtype]
) -> tuple[Tensor, float]:
    """What a 16-bit model's output is compared with, and how far off it may be.

    That is twice as far from the model in float32 as the original is, or else one rounding.
    """
    if widened is not None and original.is_floating_point():
        own = relative_error(original, widened)
        if 0 < own < math.inf:
            return widened, max(2 * own, FLOAT32_LIMIT)
    return original, max(torch.finfo(dtype).eps for dtype in dtypes)
