"""x less the logarithm of the sum of e^x along the row."""

import triton
import triton.language as tl

from autoselect.catalogue import row_ops
from autoselect.variants.constants import LOG2E
from autoselect.variants.polynomials import power_of_two
from autoselect.variants.rows import online_sum_exp, row_max, row_sum


@row_ops.log_softmax.variant
@triton.jit
def three_pass(x):
    shifted = x - row_max(x)
    return shifted - tl.log(row_sum(tl.exp(shifted)))


@row_ops.log_softmax.variant
@triton.jit
def online(x):
    return (x - row_max(x)) - tl.log(online_sum_exp(x))


@row_ops.log_softmax.variant
@triton.jit
def polynomial(x):
    shifted = x - row_max(x)
    return shifted - tl.log(row_sum(power_of_two(shifted * LOG2E, 5)))


@row_ops.log_softmax.variant
@triton.jit
def short_polynomial(x):
    """Degree 3, which is enough for a 16-bit result."""
    shifted = x - row_max(x)
    return shifted - tl.log(row_sum(power_of_two(shifted * LOG2E, 3)))


@row_ops.log_softmax.variant
@triton.jit
def one_subtraction(x):
    """Adding the logarithm to a large maximum rounds most of it away."""
    return x - (row_max(x) + tl.log(online_sum_exp(x)))
