"""The natural logarithm."""

import triton
import triton.language as tl

from autoselect import ops
from autoselect.variants.constants import LN2
from autoselect.variants.polynomials import binary_logarithm


@ops.log.variant
@triton.jit
def builtin(x):
    return tl.log(x)


@ops.log.variant
@triton.jit
def log2_ln2(x):
    return tl.log2(x) * LN2


@ops.log.variant
@triton.jit
def polynomial(x):
    return binary_logarithm(x) * LN2
