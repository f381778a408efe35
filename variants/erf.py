"""The error function."""

import triton
import triton.language as tl

from autoselect.catalogue import built_in
from autoselect.variants.constants import LOG2E
from autoselect.variants.polynomials import power_of_two


@built_in.erf.variant
@triton.jit
def builtin(x):
    return tl.erf(x)


@built_in.erf.variant
@triton.jit
def polynomial(x):
    """x + x P(x^2) below 1, and 1 - e^Q(|x|) from there to 4, where the result has reached 1."""
    a = tl.minimum(tl.abs(x), 4.0, propagate_nan=tl.PropagateNan.ALL)
    s = a * a
    p = ((7.8538841e-05 * s - 0.000801020108) * s + 0.00518832863) * s - 0.0268538125
    p = ((p * s + 0.112835852) * s - 0.376126258) * s + 0.128379166
    q = ((0.000185574009 * a - 0.0029396073) * a + 0.0218053183) * a - 0.103037369
    q = ((q * a - 0.638225677) * a - 1.12704004) * a - 0.000353719497
    far = 1 - power_of_two(q * LOG2E, 5)
    return tl.where(a < 1, p * x + x, tl.where(x < 0, -far, far))
