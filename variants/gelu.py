"""x times the normal distribution function of x."""

import triton
import triton.language as tl

from autoselect.catalogue import built_in
from autoselect.variants.constants import SQRT_HALF
from autoselect.variants.polynomials import power_of_two


@built_in.gelu.variant
@triton.jit
def error_function(x):
    """Cancels for negative x, as torch's does, but may reach 0 sooner."""
    return 0.5 * x * (1 + tl.erf(x * SQRT_HALF))


@built_in.gelu.variant
@triton.jit
def polynomial(x):
    """The tail is 2^P(|x|), off by 3e-8. P falls for ever, so the tail ends at exactly 0."""
    a = tl.abs(x)
    p = ((-2.35751218e-06 * a + 3.38986476e-05) * a - 0.00016142161) * a - 0.000193257825
    p = (((p * a + 0.00713178052) * a - 0.0525392661) * a - 0.459195677) * a - 1.15110641
    tail = power_of_two(p * a - 1, 5)
    return x * tl.where(x > 0, 1 - tail, tail)
