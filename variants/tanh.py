"""The hyperbolic tangent."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from autoselect.catalogue import built_in
from autoselect.variants.polynomials import clamp


@built_in.tanh.variant
@triton.jit
def library(x):
    """The vendor's own. Each backend finds it in its own place."""
    return libdevice.tanh(x)


@built_in.tanh.variant
@triton.jit
def scaled_sigmoid(x):
    """Cancels near 0: the error there is 1e-7 absolute, not relative."""
    return 2 * tl.sigmoid(2 * x) - 1


@built_in.tanh.variant
@triton.jit
def one_minus_ratio(x):
    """Cancels near 0: the result is 0 for x = 1e-8."""
    return 1 - 2 / (tl.exp(2 * x) + 1)


@built_in.tanh.variant
@triton.jit
def exp_ratio(x):
    """NaN once either exponential overflows (beyond 88.7 or -88.7)."""
    return (tl.exp(x) - tl.exp(-x)) / (tl.exp(x) + tl.exp(-x))


@built_in.tanh.variant
@triton.jit
def clamped_ratio(x):
    """tanh is 1 in fp32 from x = 9.1, so clamping at 10 only removes the overflow."""
    e = tl.exp(2 * clamp(x, -10.0, 10.0))
    return (e - 1) / (e + 1)


@built_in.tanh.variant
@triton.jit
def rational(x):
    """x P(x^2) / Q(x^2), off by 2e-8 before rounding and accurate near 0.

    It passes 1 just before x = 9.5, so the outer clamp saturates at exactly 1.
    """
    x = clamp(x, -9.5, 9.5)
    s = x * x
    p = (((1.34198334e-08 * s + 2.06612707e-05) * s + 0.00349899656) * s + 0.133839807) * s + 1
    q = (((7.80473401e-07 * s + 0.000329103917) * s + 0.0258902082) * s + 0.467173022) * s + 1
    return clamp(x * p / q, -1.0, 1.0)
