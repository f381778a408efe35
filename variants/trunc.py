"""The nearest whole number towards 0."""

import triton
import triton.language as tl

from autoselect.catalogue import built_in
from autoselect.variants.polynomials import with_sign_of


@built_in.trunc.variant
@triton.jit
def by_sign(x):
    return tl.where(x < 0, tl.ceil(x), tl.floor(x))


@built_in.trunc.variant
@triton.jit
def of_size(x):
    x = x.to(tl.float32)
    return with_sign_of(tl.floor(tl.abs(x)), x)
