"""x / y."""

import triton
import triton.language as tl

from autoselect.catalogue import built_in


@built_in.div.variant
@triton.jit
def plain(x, y):
    return x / y


@built_in.div.variant
@triton.jit
def rounded(x, y):
    """Correctly rounded, which `/` need not be."""
    return tl.div_rn(x, y)


@built_in.div.variant
@triton.jit
def fast(x, y):
    return tl.fdiv(x, y)


@built_in.div.variant
@triton.jit
def reciprocal(x, y):
    """x / x need not be 1 in fp32, and the result is inf where 1 / y overflows."""
    return x * (1.0 / y)
