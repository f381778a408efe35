"""The cosine."""

import triton
import triton.language as tl

from autoselect.catalogue import built_in


@built_in.cos.variant
@triton.jit
def builtin(x):
    return tl.cos(x)
