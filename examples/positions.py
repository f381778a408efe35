"""Adds a learned bias to each token by its position in a window. It has a line that goes scalar.

autoselect advise examples/positions.py
"""

import triton
import triton.language as tl


@triton.jit
def add_window_bias(scores, slope_pointer, window: tl.int32, length, BLOCK: tl.constexpr):
    lanes = tl.arange(0, BLOCK)
    head = tl.program_id(0)
    row = scores + head * length + lanes
    in_window = lanes % window
    bias = tl.load(slope_pointer + head) * in_window
    tl.store(row, tl.load(row, mask=lanes < length) + bias, mask=lanes < length)


def with_window_bias(scores, slopes, window):
    """`scores` is contiguous [heads, length], with a length of at most 2048."""
    heads, length = scores.shape
    add_window_bias[(heads,)](scores, slopes, window, length, BLOCK=2048)
    return scores
