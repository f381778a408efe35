"""log(1 + x), without losing a small x in the sum."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from autoselect.catalogue import built_in
from autoselect.variants.constants import LN2
from autoselect.variants.polynomials import binary_logarithm_of_normal, lost_in_one_plus


@built_in.log1p.variant
@triton.jit
def library(x):
    return libdevice.log1p(x)


@built_in.log1p.variant
@triton.jit
def corrected(x):
    return tl.log(1 + x) + lost_in_one_plus(x)


@built_in.log1p.variant
@triton.jit
def polynomial(x):
    return binary_logarithm_of_normal((1 + x).to(tl.float32), 0.0) * LN2 + lost_in_one_plus(x)
