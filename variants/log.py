"""The natural logarithm."""

import triton
import triton.language as tl

from autoselect.catalogue import built_in
from autoselect.variants.constants import LN2
from autoselect.variants.polynomials import binary_logarithm


@built_in.log.variant
@triton.jit
def builtin(x):
    return tl.log(x)


@built_in.log.variant
@triton.jit
def log2_ln2(x):
    return tl.log2(x) * LN2


@built_in.log.variant
@triton.jit
def polynomial(x):
    return binary_logarithm(x) * LN2
