import triton
import triton.language as tl
import math, torch


@triton.autotune([triton.Config({"B": b}) for b in (2, 4)], [])
@triton.jit
def k(X, a=None, B: tl.constexpr = 8):
    tl.store(X + tl.arange(0, B), a)


k[(1,)](x, n)
