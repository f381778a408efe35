"""Approximations that several variants share. scripts/derive_polynomials.py gives the figures."""

import triton
import triton.language as tl

from autoselect.variants.constants import LOG2E, SMALLEST_NORMAL


@triton.jit
def clamp(x, low: tl.constexpr, high: tl.constexpr):
    """Keeps NaN, which the default maximum and minimum would swallow."""
    x = tl.maximum(x, low, propagate_nan=tl.PropagateNan.ALL)
    return tl.minimum(x, high, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def with_sign_of(size, x):
    """For float32. It keeps the sign of a zero, which no comparison sees."""
    sign = x.to(tl.int32, bitcast=True) & -0x80000000
    return (size.to(tl.int32, bitcast=True) | sign).to(tl.float32, bitcast=True)


@triton.jit
def power_of_two(t, degree: tl.constexpr):
    """2^t as 2^floor(t) times a polynomial: off by 9.2e-8 at degree 5, 1e-4 at degree 3.

    The clamp makes the exponent field 0 or 255, so the ends are exactly 0 and inf. Subnormal
    results are flushed, so it is for a value that is added to something larger.
    """
    t = clamp(t.to(tl.float32), -127.0, 128.0)
    n = tl.floor(t)
    f = t - n
    if degree == 3:
        p = (0.0782679688 * f + 0.226307684) * f + 0.695424347
    else:
        p = (0.00187931863 * f + 0.00899099513) * f + 0.0558186759
        p = (p * f + 0.240159271) * f + 0.693151739
    scale = (n * 8388608.0 + 1065353216.0).to(tl.int32).to(tl.float32, bitcast=True)
    return (p * f + 1.0) * scale


@triton.jit
def exponential(x, degree: tl.constexpr):
    """e^x as a square, which reaches the subnormals."""
    root = power_of_two(x * (0.5 * LOG2E), degree)
    return root * root


@triton.jit
def binary_logarithm_of_normal(x, less):
    """log2(2^e m) = e + P(m - 1), m in [sqrt(1/2), sqrt(2)): off by 1.7e-7."""
    offset = x.to(tl.int32, bitcast=True) - 0x3F3504F3
    f = ((offset & 0x007FFFFF) + 0x3F3504F3).to(tl.float32, bitcast=True) - 1.0
    p = ((-0.145811645 * f + 0.234042352) * f - 0.248876871) * f + 0.287098702
    p = (((p * f - 0.360239639) * f + 0.480923242) * f - 0.721352788) * f + 1.44269496
    y = p * f + ((offset >> 23).to(tl.float32) - less)
    y = tl.where(x < SMALLEST_NORMAL, tl.where(x < 0.0, float("nan"), float("-inf")), y)
    return tl.where(x < float("inf"), y, x)


@triton.jit
def binary_logarithm(x):
    x = x.to(tl.float32)
    is_subnormal = x < SMALLEST_NORMAL
    normal = tl.where(is_subnormal, x * 8388608.0, x)
    return binary_logarithm_of_normal(normal, tl.where(is_subnormal, 23.0, 0.0))


@triton.jit
def less_one(e, x):
    """e - 1 for e = e^x. Near 0, where that cancels, it is Taylor's series: off by 5e-8."""
    p = (((x * (1 / 720) + 1 / 120) * x + 1 / 24) * x + 1 / 6) * x + 0.5
    return tl.where(tl.abs(x) < 0.25, (p * x + 1) * x, e - 1)


@triton.jit
def lost_in_one_plus(x):
    """What rounding 1 + x drops. Added to log(1 + x), it restores the precision near 0."""
    return tl.where(tl.abs(x) < 1, x - ((1 + x) - 1), 0)
