"""|x|."""

import triton
import triton.language as tl

from autoselect.catalogue import built_in


@built_in.abs.variant
@triton.jit
def builtin(x):
    return tl.abs(x)


@built_in.abs.variant
@triton.jit
def max_negated(x):
    """Keeps NaN, since both operands are NaN together."""
    return tl.maximum(x, -x)


@built_in.abs.variant
@triton.jit
def propagating(x):
    return tl.maximum(x, -x, propagate_nan=tl.PropagateNan.ALL)
