"""Each row over its root mean square, times `weight`. An absent weight arrives as 1."""

import triton
import triton.language as tl

from autoselect.catalogue import row_ops
from autoselect.variants.rows import row_mean


@row_ops.rms_norm.variant
@triton.jit
def rsqrt(x, weight, eps):
    return x * tl.rsqrt(row_mean(x * x) + eps) * weight


@row_ops.rms_norm.variant
@triton.jit
def reciprocal(x, weight, eps):
    return x * (1.0 / tl.sqrt(row_mean(x * x) + eps)) * weight


@row_ops.rms_norm.variant
@triton.jit
def divide(x, weight, eps):
    return x / tl.sqrt(row_mean(x * x) + eps) * weight
