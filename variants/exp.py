"""e^x."""

import triton
import triton.language as tl

from autoselect.catalogue import built_in
from autoselect.variants.polynomials import exponential


@built_in.exp.variant
@triton.jit
def builtin(x):
    return tl.exp(x)


@built_in.exp.variant
@triton.jit
def polynomial(x):
    return exponential(x, 5)


@built_in.exp.variant
@triton.jit
def short_polynomial(x):
    """Degree 3, which is enough for a 16-bit result."""
    return exponential(x, 3)
