"""The smaller of x and y, or NaN if either is."""

import triton
import triton.language as tl

from autoselect.catalogue import built_in


@built_in.minimum.variant
@triton.jit
def where_less(x, y):
    """Swallows a NaN in x, which compares false."""
    return tl.where(x < y, x, y)


@built_in.minimum.variant
@triton.jit
def builtin(x, y):
    """Swallows NaN: by default Triton returns the other operand."""
    return tl.minimum(x, y)


@built_in.minimum.variant
@triton.jit
def propagating(x, y):
    return tl.minimum(x, y, propagate_nan=tl.PropagateNan.ALL)


@built_in.minimum.variant
@triton.jit
def where_or_nan(x, y):
    return tl.where((x < y) | (x != x), x, y)
