"""The nearest whole number below."""

import triton
import triton.language as tl

from autoselect.catalogue import built_in


@built_in.floor.variant
@triton.jit
def builtin(x):
    return tl.floor(x)
