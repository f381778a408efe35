"""Each row divided by its own number. `total` arrives as [rows, 1]."""

import triton
import triton.language as tl  # noqa: F401  (Triton's interpreter needs it in scope)

from autoselect import ops


@ops.normalise.variant
@triton.jit
def divide(acc, total):
    return acc / total


@ops.normalise.variant
@triton.jit
def reciprocal(acc, total):
    """One division a row instead of one an element."""
    r = 1.0 / total
    return acc * r


@ops.normalise.variant
@triton.jit
def inline_reciprocal(acc, total):
    """Published as slower than `reciprocal` in fp16, though it is the same program."""
    return acc * (1.0 / total)
