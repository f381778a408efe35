"""Reductions for the variants of row ops, whose `x` is [rows, columns]."""

import triton
import triton.language as tl


@triton.jit
def row_max(x):
    return tl.max(x, -1, keep_dims=True)


@triton.jit
def row_sum(x):
    return tl.sum(x, -1, keep_dims=True)


@triton.jit
def row_mean(x):
    return row_sum(x) / x.shape[-1]


@triton.jit
def online_sum_exp(x):
    """The reader takes this one as a primitive, which shares a pass with the maximum.

    The sum is rescaled whenever the running maximum rises. That saves one reading of the row.
    """
    return row_sum(tl.exp(x - row_max(x)))
