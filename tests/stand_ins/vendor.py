"""Huawei's fused ops on CPU tensors, with the signatures and limits that op-plugin gives them.

The maths is that of its documentation and of its tests' references. No backward pass of the real
ones can be differentiated again.
"""

import sys
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch.autograd.function import once_differentiable


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx, maths, *tensors):
        ctx.maths = maths
        ctx.save_for_backward(*tensors)
        return maths(*(x.float() for x in tensors)).to(tensors[0].dtype).contiguous()

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        with torch.enable_grad():
            leaves = [x.detach().float().requires_grad_() for x in ctx.saved_tensors]
            return None, *torch.autograd.grad(ctx.maths(*leaves), leaves, grad.float())


def _rstd(x, epsilon):
    return torch.rsqrt(x.float().square().mean(-1, keepdim=True) + epsilon)


def npu_rms_norm(x, gamma, epsilon=1e-6):
    assert 2 <= x.dim() <= 8 and gamma.dtype == x.dtype and gamma.shape == x.shape[-1:]
    return _Fused.apply(lambda v, w: v * _rstd(v, epsilon) * w, x, gamma), _rstd(x, epsilon)


def npu_add_rms_norm(x1, x2, gamma, epsilon=1e-6):
    assert x1.shape == x2.shape and not (torch.is_grad_enabled() and x1.requires_grad)
    total = x1 + x2
    return *npu_rms_norm(total, gamma, epsilon), total


def npu_swiglu(x, dim=-1):
    assert x.is_contiguous() and x.shape[dim] % 2 == 0
    return _Fused.apply(lambda v: F.silu(v.chunk(2, dim)[0]) * v.chunk(2, dim)[1], x)


def npu_gelu(x, *, approximate="none"):
    return _Fused.apply(lambda v: F.gelu(v, approximate=approximate), x)


def npu_scaled_masked_softmax(x, mask, scale=1, fixed_triu_mask=False):
    assert x.dim() == 4 and all(n % 32 == 0 and n <= 4096 for n in x.shape[-2:])
    assert mask.dtype == torch.bool
    return _Fused.apply(lambda v: (v * scale).masked_fill(mask, -10000).softmax(-1), x)


def install(monkeypatch):
    """Into the stand-in for torch_npu, if there is one. Gives the list of calls."""
    calls, torch_npu = [], sys.modules.get("torch_npu") or SimpleNamespace()

    def noted(function):
        def call(*args, **keywords):
            calls.append(SimpleNamespace(name=function.__name__, args=args, keywords=keywords))
            return function(*args, **keywords)

        return call

    for name in (name for name in globals() if name.startswith("npu_")):
        monkeypatch.setattr(torch_npu, name, noted(globals()[name]), raising=False)
    monkeypatch.setitem(sys.modules, "torch_npu", torch_npu)
    return calls
