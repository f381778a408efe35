"""An op as a user would write it, with one plain variant."""

import torch
import triton
import triton.language as tl

from autoselect import Op

quick_gelu = Op("quick_gelu", lambda x: x * torch.sigmoid(1.702 * x))


@quick_gelu.variant
@triton.jit
def plain(x):
    return x * tl.sigmoid(1.702 * x)
