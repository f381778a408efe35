"""e^x - 1, without cancelling near 0."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from autoselect.catalogue import built_in
from autoselect.variants.constants import LOG2E
from autoselect.variants.polynomials import less_one, power_of_two


@built_in.expm1.variant
@triton.jit
def library(x):
    return libdevice.expm1(x)


@built_in.expm1.variant
@triton.jit
def series(x):
    return less_one(tl.exp(x), x)


@built_in.expm1.variant
@triton.jit
def polynomial(x):
    return less_one(power_of_two(x * LOG2E, 5), x)
