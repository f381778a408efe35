"""The larger of x and y, or NaN if either is."""

import triton
import triton.language as tl

from autoselect.catalogue import built_in


@built_in.maximum.variant
@triton.jit
def where_greater(x, y):
    """Swallows a NaN in x, which compares false."""
    return tl.where(x > y, x, y)


@built_in.maximum.variant
@triton.jit
def builtin(x, y):
    """Swallows NaN: by default Triton returns the other operand."""
    return tl.maximum(x, y)


@built_in.maximum.variant
@triton.jit
def propagating(x, y):
    return tl.maximum(x, y, propagate_nan=tl.PropagateNan.ALL)


@built_in.maximum.variant
@triton.jit
def where_or_nan(x, y):
    return tl.where((x > y) | (x != x), x, y)
