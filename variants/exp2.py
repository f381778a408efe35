"""2^x."""

import triton
import triton.language as tl

from autoselect.catalogue import built_in
from autoselect.variants.constants import LN2, TWO_TO_MINUS_32
from autoselect.variants.polynomials import power_of_two


@triton.jit
def down_to_subnormals(x, degree: tl.constexpr):
    x = x.to(tl.float32)
    is_low = x < -64
    return power_of_two(tl.where(is_low, x + 32, x), degree) * tl.where(
        is_low, TWO_TO_MINUS_32, 1.0
    )


@built_in.exp2.variant
@triton.jit
def builtin(x):
    return tl.exp2(x)


@built_in.exp2.variant
@triton.jit
def exp_ln2(x):
    """The product's rounding is magnified, so in fp32 whole powers are not exact."""
    return tl.exp(x * LN2)


@built_in.exp2.variant
@triton.jit
def polynomial(x):
    return down_to_subnormals(x, 5)


@built_in.exp2.variant
@triton.jit
def short_polynomial(x):
    """Degree 3, which is enough for a 16-bit result."""
    return down_to_subnormals(x, 3)
