"""Each row at mean 0 and variance 1, times `weight` plus `bias`. Absent ones are 1 and -0."""

import triton
import triton.language as tl

from autoselect.catalogue import row_ops
from autoselect.variants.constants import TWO_TO_MINUS_32
from autoselect.variants.rows import row_max, row_mean

# The squares of values up to twice this add up without overflow, and dwarf any `eps`.
LARGEST_UNSCALED = tl.constexpr(2.0**47)


@triton.jit
def scale_into_range(x):
    """A power of two, so that scaling is exact. It is 1 for all but huge rows."""
    bits = row_max(tl.abs(x)).to(tl.int32, bitcast=True) & 0x7F800000
    return LARGEST_UNSCALED / tl.maximum(bits.to(tl.float32, bitcast=True), LARGEST_UNSCALED)


@triton.jit
def centred_and_variance(x):
    """The first mean is rounded, by as much as the row may vary. The second takes that out."""
    scale = scale_into_range(x)
    rough = x * scale - row_mean(x * TWO_TO_MINUS_32) * (scale / TWO_TO_MINUS_32)
    drift, square = row_mean(rough), row_mean(rough * rough)
    return rough - drift, square - drift * drift


@row_ops.layer_norm.variant
@triton.jit
def corrected(x, weight, bias, eps):
    centred, variance = centred_and_variance(x)
    return centred * tl.rsqrt(variance + eps) * weight + bias


@row_ops.layer_norm.variant
@triton.jit
def corrected_divide(x, weight, bias, eps):
    centred, variance = centred_and_variance(x)
    return centred / tl.sqrt(variance + eps) * weight + bias


@row_ops.layer_norm.variant
@triton.jit
def two_pass(x, weight, bias, eps):
    """Where the mean is large, its rounding shows in every result."""
    centred = x - row_mean(x)
    return centred * tl.rsqrt(row_mean(centred * centred) + eps) * weight + bias


@row_ops.layer_norm.variant
@triton.jit
def one_pass(x, weight, bias, eps):
    """The variance as a difference of two means, which cancels where the mean is large."""
    mean = row_mean(x)
    return (x - mean) * tl.rsqrt(row_mean(x * x) - mean * mean + eps) * weight + bias
