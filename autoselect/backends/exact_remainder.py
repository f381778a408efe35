"""C's `fmod` in Triton, for triton-ascend, which has none. Its `%` rounds the quotient."""

import triton
import triton.language as tl


@triton.jit
def _scaled_towards(step, left):
    """By a power of two, until their quotient is below 2^10 or the factor is 2^100."""
    factor = tl.minimum(tl.maximum(left / step * 0.001953125, 1.0), 1.2676506002282294e30)
    return step * (factor.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)


@triton.jit
def _reduced(left, step):
    """Exact for a quotient below 2^10, since `step` is taken in halves of 12 bits."""
    whole = tl.floor(left / step)
    high = (step.to(tl.int32, bitcast=True) & -4096).to(tl.float32, bitcast=True)
    left = (left - whole * high) - whole * (step - high)
    return tl.where(left < 0, left + step, left)


@triton.jit
def fmod(dividend, divisor):
    dividend, divisor = tl.broadcast(tl.cast(dividend, tl.float32), tl.cast(divisor, tl.float32))
    size, step = tl.abs(dividend), tl.abs(divisor)
    is_defined = (size < float("inf")) & (step > 0)
    is_divided = is_defined & (size >= step)
    left, step = tl.where(is_divided, size, 0.0), tl.where(is_divided, step, 1.0)
    largest = tl.max(left / step)
    if largest >= 1024.0:  # Long division, of which each pass takes at least 9 bits.
        for _ in range(tl.where(largest < 1e9, 3, 32)):
            scaled = _scaled_towards(_scaled_towards(_scaled_towards(step, left), left), left)
            left = _reduced(left, scaled)
    left = tl.where(is_divided, _reduced(left, step), tl.where(is_defined, size, float("nan")))
    sign = dividend.to(tl.int32, bitcast=True) & -0x80000000
    return (left.to(tl.int32, bitcast=True) | sign).to(tl.float32, bitcast=True)
