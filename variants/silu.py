"""x sigmoid(x)."""

import triton
import triton.language as tl

from autoselect.catalogue import built_in
from autoselect.variants.constants import LOG2E
from autoselect.variants.polynomials import power_of_two


@built_in.silu.variant
@triton.jit
def times_sigmoid(x):
    return x * tl.sigmoid(x)


@built_in.silu.variant
@triton.jit
def quotient(x):
    return x / (1 + tl.exp(-x))


@built_in.silu.variant
@triton.jit
def polynomial(x):
    return x / (1 + power_of_two(x * -LOG2E, 5))


@built_in.silu.variant
@triton.jit
def short_polynomial(x):
    """Degree 3, which is enough for a 16-bit result."""
    return x / (1 + power_of_two(x * -LOG2E, 3))
