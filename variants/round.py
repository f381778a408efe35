"""The nearest whole number, and of two the even one."""

import triton
import triton.language as tl

from autoselect.catalogue import built_in
from autoselect.variants.polynomials import with_sign_of


@built_in.round.variant
@triton.jit
def by_addition(x):
    """A float32 from 2^23 up has no fraction, so the addition itself rounds."""
    x = x.to(tl.float32)
    size = tl.abs(x)
    return with_sign_of(tl.where(size < 8388608.0, (size + 8388608.0) - 8388608.0, size), x)


@built_in.round.variant
@triton.jit
def by_floor(x):
    x = x.to(tl.float32)
    size = tl.abs(x)
    below = tl.floor(size)
    rest, is_odd = size - below, tl.floor(below * 0.5) != below * 0.5
    return with_sign_of(tl.where((rest > 0.5) | ((rest == 0.5) & is_odd), below + 1, below), x)
