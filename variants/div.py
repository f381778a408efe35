"""x / y."""

import triton
import triton.language as tl

from autoselect import ops


@ops.div.variant
@triton.jit
def plain(x, y):
    return x / y


@ops.div.variant
@triton.jit
def rounded(x, y):
    """Correctly rounded, which `/` need not be."""
    return tl.div_rn(x, y)


@ops.div.variant
@triton.jit
def fast(x, y):
    return tl.fdiv(x, y)


@ops.div.variant
@triton.jit
def reciprocal(x, y):
    """inf where 1 / y overflows, which is outside the range that div is checked on."""
    return x * (1.0 / y)
