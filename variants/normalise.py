"""Each row divided by its own number. `total` arrives as [rows, 1]."""

import triton
import triton.language as tl

from autoselect.catalogue import built_in
from autoselect.variants.constants import SMALLEST_NORMAL


@built_in.normalise.variant
@triton.jit
def divide(acc, total):
    return acc / total


@built_in.normalise.variant
@triton.jit
def reciprocal(acc, total):
    """One division a row instead of one an element. It is inf for a subnormal `total`."""
    r = 1.0 / total
    return acc * r


@built_in.normalise.variant
@triton.jit
def inline_reciprocal(acc, total):
    """Published as slower than `reciprocal` in fp16, though it is the same program."""
    return acc * (1.0 / total)


@built_in.normalise.variant
@triton.jit
def scaled_reciprocal(acc, total):
    """A subnormal `total` is scaled up first, so that its reciprocal is finite."""
    scale = tl.where(tl.abs(total) < SMALLEST_NORMAL, 16777216.0, 1.0)
    return acc * (1.0 / (total * scale)) * scale
