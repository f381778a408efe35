"""The square root."""

import triton
import triton.language as tl

from autoselect.catalogue import built_in


@built_in.sqrt.variant
@triton.jit
def builtin(x):
    return tl.sqrt(x)


@built_in.sqrt.variant
@triton.jit
def rounded(x):
    """Correctly rounded, which tl.sqrt need not be."""
    return tl.sqrt_rn(x)


@built_in.sqrt.variant
@triton.jit
def times_rsqrt(x):
    """NaN at 0 and at inf, where it multiplies 0 by inf."""
    return x * tl.rsqrt(x)


@built_in.sqrt.variant
@triton.jit
def inverse_rsqrt(x):
    return 1.0 / tl.rsqrt(x)
