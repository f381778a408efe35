"""1 / (1 + e^-x)."""

import triton
import triton.language as tl

from autoselect.catalogue import built_in
from autoselect.variants.constants import LOG2E
from autoselect.variants.polynomials import power_of_two


@built_in.sigmoid.variant
@triton.jit
def builtin(x):
    return tl.sigmoid(x)


@built_in.sigmoid.variant
@triton.jit
def reciprocal(x):
    return 1 / (1 + tl.exp(-x))


@built_in.sigmoid.variant
@triton.jit
def exp_ratio(x):
    """Saves the negation, but is NaN once e^x overflows (x > 88.7)."""
    return tl.exp(x) / (1 + tl.exp(x))


@built_in.sigmoid.variant
@triton.jit
def clamped_ratio(x):
    """The ratio is already exactly 1 at x = 20, so nothing is lost by stopping there."""
    e = tl.exp(tl.minimum(x, 20.0, propagate_nan=tl.PropagateNan.ALL))
    return e / (1 + e)


@built_in.sigmoid.variant
@triton.jit
def polynomial(x):
    return 1 / (1 + power_of_two(x * -LOG2E, 5))


@built_in.sigmoid.variant
@triton.jit
def short_polynomial(x):
    """Degree 3, which is enough for a 16-bit result."""
    return 1 / (1 + power_of_two(x * -LOG2E, 3))
