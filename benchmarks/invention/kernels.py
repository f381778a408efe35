"""Kernels as they are first written, for `advise --target sm_90` to improve."""

import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def attention(
    Q, K, V, O, scale, cap, N,  # noqa: E741
    D: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, KIND: tl.constexpr,
):  # fmt: skip
    """KIND 0 takes a softmax of the scores, 1 caps them first, and 2 takes their sigmoid."""
    first, features = tl.program_id(1) * N, tl.arange(0, D)[None, :]
    own = (first + tl.program_id(0) * BM + tl.arange(0, BM))[:, None] * D + features
    queries = tl.load(Q + own)
    peak = tl.full([BM], float("-inf"), tl.float32)
    total, result = tl.zeros([BM], tl.float32), tl.zeros([BM, D], tl.float32)
    for block in range(first, first + N, BN):
        theirs = (block + tl.arange(0, BN))[:, None] * D + features
        values = tl.load(V + theirs)
        scores = scale * tl.dot(queries, tl.trans(tl.load(K + theirs)))
        if KIND == 1:
            scores = libdevice.tanh(scores / cap) * cap
        if KIND == 2:
            weights = tl.sigmoid(scores - 8.0)
        else:
            risen = tl.maximum(peak, tl.max(scores, 1))
            weights, decay = tl.exp(scores - risen[:, None]), tl.exp(peak - risen)
            peak, total = risen, total * decay + tl.sum(weights, 1)
            result *= decay[:, None]
        result += tl.dot(weights.to(values.dtype), values)
    if KIND != 2:
        result /= total[:, None]
    tl.store(O + own, result)


@triton.jit
def swiglu(gates, ups, out, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(gates + offsets).to(tl.float32)
    activated = gate * tl.sigmoid(gate)
    tl.store(out + offsets, activated.to(out.dtype.element_ty) * tl.load(ups + offsets))


@triton.jit
def gelu(inputs, out, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(inputs + offsets).to(tl.float32)
    tl.store(out + offsets, 0.5 * x * (1 + tl.erf(x * 0.7071067811865476)))


@triton.jit
def log_sum_exp(logits, out, temperature, columns, BLOCK: tl.constexpr):
    row = logits + tl.program_id(0) * columns
    peak, total = float("-inf"), 0.0
    for start in range(0, columns, BLOCK):
        x = tl.load(row + start + tl.arange(0, BLOCK)).to(tl.float32) / temperature
        risen = tl.maximum(peak, tl.max(x))
        total = total * tl.exp(peak - risen) + tl.sum(tl.exp(x - risen))
        peak = risen
    tl.store(out + tl.program_id(0), peak + tl.log(total))
