"""max(x, 0), with NaN kept."""

import triton
import triton.language as tl

from autoselect.catalogue import built_in


@built_in.relu.variant
@triton.jit
def where_positive(x):
    """Swallows NaN, which compares false."""
    return tl.where(x > 0, x, 0)


@built_in.relu.variant
@triton.jit
def half_sum(x):
    """NaN at -inf, and inf once 2x overflows."""
    return (x + tl.abs(x)) * 0.5


@built_in.relu.variant
@triton.jit
def max_zero(x):
    """Swallows NaN: Triton's default maximum returns the other operand."""
    return tl.maximum(x, 0)


@built_in.relu.variant
@triton.jit
def propagating(x):
    """One instruction on the A3, where the default maximum takes seven or eight."""
    return tl.maximum(x, 0, propagate_nan=tl.PropagateNan.ALL)


@built_in.relu.variant
@triton.jit
def where_negative(x):
    return tl.where(x < 0, 0, x)
