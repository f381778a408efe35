"""The nearest whole number above."""

import triton
import triton.language as tl

from autoselect.catalogue import built_in


@built_in.ceil.variant
@triton.jit
def builtin(x):
    return tl.ceil(x)
