"""The sine."""

import triton
import triton.language as tl

from autoselect.catalogue import built_in
from autoselect.variants.periodic import sine


@built_in.sin.variant
@triton.jit
def builtin(x):
    """On the A3 it is wrong for large arguments."""
    return tl.sin(x)


@built_in.sin.variant
@triton.jit
def sin_of_any_size(x):
    """It branches, so only Triton can run it."""
    x = x.to(tl.float32)
    y = sine(tl.abs(x), 0.0)
    return tl.where(x < 0, -y, tl.where(x == 0, x, y))
