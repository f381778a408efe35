"""e^x - 1, without cancelling near 0."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from autoselect import ops
from autoselect.variants.constants import LOG2E
from autoselect.variants.polynomials import less_one, power_of_two


@ops.expm1.variant
@triton.jit
def library(x):
    return libdevice.expm1(x)


@ops.expm1.variant
@triton.jit
def series(x):
    return less_one(tl.exp(x), x)


@ops.expm1.variant
@triton.jit
def polynomial(x):
    return less_one(power_of_two(x * LOG2E, 5), x)
