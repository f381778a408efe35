"""The binary logarithm."""

import triton
import triton.language as tl

from autoselect.catalogue import built_in
from autoselect.variants.constants import LOG2E
from autoselect.variants.polynomials import binary_logarithm


@built_in.log2.variant
@triton.jit
def builtin(x):
    return tl.log2(x)


@built_in.log2.variant
@triton.jit
def log_log2e(x):
    """Not exact at powers of two."""
    return tl.log(x) * LOG2E


@built_in.log2.variant
@triton.jit
def polynomial(x):
    return binary_logarithm(x)
