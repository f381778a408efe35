"""1 / sqrt(x)."""

import triton
import triton.language as tl

from autoselect.catalogue import built_in


@built_in.rsqrt.variant
@triton.jit
def builtin(x):
    return tl.rsqrt(x)


@built_in.rsqrt.variant
@triton.jit
def inverse_sqrt(x):
    return 1.0 / tl.sqrt(x)
