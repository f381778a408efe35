"""The sine and the cosine of any argument, for a device whose own go wrong on large ones."""

import triton
import triton.language as tl

# 2^192 / (2 pi).
TURNS_PER_RADIAN = tl.constexpr(0x28BE60DB9391054A7F09D5F47D4D377036D8A5664F10E410)
# The products below are exact up to this.
NEAR = tl.constexpr(8192.0)


@triton.jit
def with_fraction_of(product, first, second, third):
    """Adds a product's fraction to a sum in three parts: units of 2^-18, of 2^-36, and less."""
    fraction = (product - tl.floor(product)) * 262144.0
    rest = (fraction - tl.floor(fraction)) * 262144.0
    return first + tl.floor(fraction), second + tl.floor(rest), third + (rest - tl.floor(rest))


@triton.jit
def far_reduction(size, offset: tl.constexpr):
    """Payne and Hanek's method: the product with 1 / (2 pi), in exact parts of 12 bits by 12."""
    high = (size.to(tl.int32, bitcast=True) & -4096).to(tl.float32, bitcast=True)
    low = size - high
    first, second, third = size * 0.0, size * 0.0, size * 0.0
    for k in range(16):  # Unrolled, it would take Huawei's compiler half a minute.
        high, low, digit = high * (1 / 4096), low * (1 / 4096), 0.0
        for j in tl.static_range(16):
            digit = tl.where(k == j, ((TURNS_PER_RADIAN >> (180 - 12 * j)) & 4095) * 1.0, digit)
        first, second, third = with_fraction_of(high * digit, first, second, third)
        first, second, third = with_fraction_of(low * digit, first, second, third)
    n = tl.floor((first + second * (1 / 262144)) * (1 / 131072) + (0.5 + offset))
    left = (first - (n - offset) * 131072.0) * 262144.0 + second + third
    return n, left * (6.283185307179586 / 68719476736)


@triton.jit
def sine(size, offset: tl.constexpr):
    """sin(size) if `offset` is 0, and cos(size) if it is 1/2, as in the CPU backend's maths.h."""
    n = tl.floor(size * 0.318309886 + (0.5 + offset))
    turns = n - offset
    left = (size - turns * 3.140625) - turns * 0.0009675025939941406
    left = (left - turns * 1.5099067240953445e-07) - turns * 5.1266883e-12
    is_far = size > NEAR
    if tl.max(tl.where(is_far, 1.0, 0.0)) > 0:  # Seldom, and it takes twenty times as long.
        far_n, far_left = far_reduction(size, offset)
        n, left = tl.where(is_far, far_n, n), tl.where(is_far, far_left, left)
    s = left * left
    p = (s * (1 / 6227020800) - 1 / 39916800) * s + 1 / 362880
    y = left * ((((p * s - 1 / 5040) * s + 1 / 120) * s - 1 / 6) * s + 1)
    # The peak is exactly 1, which the polynomial's roundings would miss or pass.
    is_peak = tl.abs(tl.abs(left) - 1.5707964) < 0.0002
    y = tl.where(is_peak | (tl.abs(y) > 1), tl.where(left < 0, -1.0, 1.0), y)
    return tl.where(tl.floor(n * 0.5) == n * 0.5, y, -y)
