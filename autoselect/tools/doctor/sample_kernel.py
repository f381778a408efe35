"""A user's kernel and a user's variant, for the self-test."""

import triton
import triton.language as tl


@triton.jit
def logistic(x):
    return tl.sigmoid(x)


@triton.jit
def add_gate(totals, gates, count, BLOCK: tl.constexpr):
    """It adds to its output, so a trial that ran on the caller's tensor would show."""
    lanes = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = lanes < count
    gate = tl.sigmoid(tl.load(gates + lanes, mask=inside))
    tl.store(totals + lanes, tl.load(totals + lanes, mask=inside) + gate, mask=inside)
