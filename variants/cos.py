"""The cosine."""

import triton
import triton.language as tl

from autoselect.catalogue import built_in
from autoselect.variants.periodic import sine


@built_in.cos.variant
@triton.jit
def builtin(x):
    """On the A3 it is wrong for large arguments."""
    return tl.cos(x)


@built_in.cos.variant
@triton.jit
def cos_of_any_size(x):
    """Not under the sine's name, since Triton 3.2 would take two functions of one name for one."""
    return sine(tl.abs(x.to(tl.float32)), 0.5)
