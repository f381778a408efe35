"""The decimal logarithm."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from autoselect.catalogue import built_in
from autoselect.variants.constants import LOG10E


@built_in.log10.variant
@triton.jit
def library(x):
    return libdevice.log10(x)


@built_in.log10.variant
@triton.jit
def log_log10e(x):
    """Not exact at powers of ten."""
    return tl.log(x) * LOG10E


@built_in.log10.variant
@triton.jit
def snapped(x):
    """A result within about two last places of a whole number becomes that number."""
    y = tl.log(x.to(tl.float32)) * LOG10E
    whole = tl.floor(y + 0.5)
    return tl.where(tl.abs(y - whole) < tl.abs(whole) * 1.5e-7, whole, y)
