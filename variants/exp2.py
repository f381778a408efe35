"""2^x."""

import triton
import triton.language as tl

from autoselect import ops
from autoselect.variants.constants import LN2
from autoselect.variants.polynomials import power_of_two


@ops.exp2.variant
@triton.jit
def builtin(x):
    return tl.exp2(x)


@ops.exp2.variant
@triton.jit
def exp_ln2(x):
    """The product's rounding is magnified: 4.1e-6 in fp32, but up to 56% in bf16."""
    return tl.exp(x * LN2)


@ops.exp2.variant
@triton.jit
def polynomial(x):
    return power_of_two(x, 5)


@ops.exp2.variant
@triton.jit
def short_polynomial(x):
    """Degree 3, which is enough for a 16-bit result."""
    return power_of_two(x, 3)
