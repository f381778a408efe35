"""Causal fused attention in Triton, with one line of autoselect.

Runs on an Ascend or NVIDIA device. Without one: TRITON_INTERPRET=1 python examples/attention.py
"""

import math

import torch
import triton
import triton.language as tl

from autoselect import autoselect, decisions


@autoselect
@triton.jit
def attention_kernel(
    queries,
    keys,
    values,
    output,
    log_totals,
    scale,
    length,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """One block of one head's queries, with the softmax kept as a running peak and total."""
    head = tl.program_id(1) * length
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    features = tl.arange(0, WIDTH)[None, :]
    q = tl.load(queries + (head + rows)[:, None] * WIDTH + features)
    peak = tl.full([BLOCK], float("-inf"), tl.float32)
    total = tl.zeros([BLOCK], tl.float32)
    acc = tl.zeros([BLOCK, WIDTH], tl.float32)
    for start in range(0, (tl.program_id(0) + 1) * BLOCK, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        k = tl.load(keys + (head + columns)[:, None] * WIDTH + features)
        v = tl.load(values + (head + columns)[:, None] * WIDTH + features)
        scores = tl.dot(q, tl.trans(k)) * scale
        scores = tl.where(rows[:, None] >= columns[None, :], scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))  # autoselect: no-nan
        weights = tl.exp2(scores - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, 1)
        acc = acc * decay[:, None] + tl.dot(weights.to(v.dtype), v)
        peak = new_peak
    acc = acc / total[:, None]
    tl.store(output + (head + rows)[:, None] * WIDTH + features, acc)
    tl.store(log_totals + head + rows, peak + tl.log2(total))


def attention(q, k, v, kernel=attention_kernel, block=32):
    """q, k and v are contiguous [heads, length, width]; length is a multiple of `block`."""
    heads, length, width = q.shape
    output = torch.empty_like(q)
    log_totals = q.new_empty(heads, length, dtype=torch.float32)
    scale = math.log2(math.e) / math.sqrt(width)
    grid = (length // block, heads)
    kernel[grid](q, k, v, output, log_totals, scale, length, WIDTH=width, BLOCK=block)
    return output


if __name__ == "__main__":
    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    q, k, v = torch.randn(3, 2, 64, 32, dtype=torch.float16, device=device)
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    print("largest difference from torch:", (attention(q, k, v) - expected).abs().max().item())
    for candidate in decisions()[0].candidates:
        print(f"{candidate.name}: {candidate.status}", candidate.reason or "")
