"""x above 0, and alpha (e^x - 1) below."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from autoselect.catalogue import built_in
from autoselect.variants.constants import LOG2E
from autoselect.variants.polynomials import less_one, power_of_two


@built_in.elu.variant
@triton.jit
def library(x, alpha):
    return tl.where(x > 0, x, libdevice.expm1(x) * alpha)


@built_in.elu.variant
@triton.jit
def series(x, alpha):
    return tl.where(x > 0, x, less_one(tl.exp(x), x) * alpha)


@built_in.elu.variant
@triton.jit
def polynomial(x, alpha):
    return tl.where(x > 0, x, less_one(power_of_two(x * LOG2E, 5), x) * alpha)
