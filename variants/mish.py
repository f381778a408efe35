"""x tanh(softplus(x)). With n = e^x (e^x + 2), that tanh is n / (n + 2)."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from autoselect.catalogue import built_in
from autoselect.variants.constants import LOG2E
from autoselect.variants.polynomials import power_of_two


@triton.jit
def times_ratio(x, e):
    n = e * (e + 2)
    return x * (n / (n + 2))


@built_in.mish.variant
@triton.jit
def library(x):
    return x * libdevice.tanh(libdevice.log1p(tl.exp(x)))


@built_in.mish.variant
@triton.jit
def ratio(x):
    """NaN once n overflows (x > 44.4)."""
    return times_ratio(x, tl.exp(x))


@built_in.mish.variant
@triton.jit
def clamped_ratio(x):
    """The ratio is already exactly 1 at x = 20. A NaN is dropped here, but kept by the factor x."""
    return times_ratio(x, tl.exp(tl.where(x < 20, x, 20)))


@built_in.mish.variant
@triton.jit
def polynomial(x):
    """e^x is the square of `root`, which joins last: x times a subnormal need not be one."""
    root = power_of_two(x * (0.5 * LOG2E), 5)
    e = root * root
    return tl.where(x < 18, x * (root * (e + 2) / (e * (e + 2) + 2)) * root, x)
