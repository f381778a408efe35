"""The sine."""

import triton
import triton.language as tl

from autoselect.catalogue import built_in


@built_in.sin.variant
@triton.jit
def builtin(x):
    return tl.sin(x)
