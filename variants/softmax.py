"""e^x over its sum along the row."""

import triton
import triton.language as tl

from autoselect.catalogue import row_ops
from autoselect.variants.polynomials import exponential
from autoselect.variants.rows import online_sum_exp, row_max, row_sum


@row_ops.softmax.variant
@triton.jit
def divide(x):
    """Three passes: the maximum, the sum, and the result."""
    e = tl.exp(x - row_max(x))
    return e / row_sum(e)


@row_ops.softmax.variant
@triton.jit
def reciprocal(x):
    e = tl.exp(x - row_max(x))
    return e * (1.0 / row_sum(e))


@row_ops.softmax.variant
@triton.jit
def online(x):
    """Two passes, with an exponential in each. It is for rows that are too long to hold."""
    return tl.exp(x - row_max(x)) * (1.0 / online_sum_exp(x))


@row_ops.softmax.variant
@triton.jit
def polynomial(x):
    e = exponential(x - row_max(x), 5)
    return e * (1.0 / row_sum(e))


@row_ops.softmax.variant
@triton.jit
def short_polynomial(x):
    """Degree 3, which is enough for a 16-bit result."""
    e = exponential(x - row_max(x), 3)
    return e * (1.0 / row_sum(e))


@row_ops.softmax.variant
@triton.jit
def unshifted(x):
    """Saves the pass for the maximum, but overflows above 88.7 and underflows far below 0."""
    e = tl.exp(x)
    return e * (1.0 / row_sum(e))
