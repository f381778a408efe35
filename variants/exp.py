"""e^x."""

import triton
import triton.language as tl

from autoselect.catalogue import built_in
from autoselect.variants.constants import LOG2E
from autoselect.variants.polynomials import exponential


@built_in.exp.variant
@triton.jit
def builtin(x):
    return tl.exp(x)


@built_in.exp.variant
@triton.jit
def exp2_log2e(x):
    """The product's rounding is magnified, by up to 4e-6 near overflow."""
    return tl.exp2(x * LOG2E)


@built_in.exp.variant
@triton.jit
def polynomial(x):
    return exponential(x, 5)


@built_in.exp.variant
@triton.jit
def short_polynomial(x):
    """Degree 3, which is enough for a 16-bit result."""
    return exponential(x, 3)
