"""Autograd for an op's kernel. The gradient comes from the op, never from a variant's formula."""

from typing import Any

import torch

from autoselect.op.definition import Definition, Function

# About what a Python autograd function adds to a forward and backward pass. A kernel that
# saves less than this would make training slower, so torch runs instead.
OVERHEAD_US = 40.0


class WithGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op: Definition, run: Function, *operands: torch.Tensor) -> torch.Tensor:
        result = run(*operands)
        ctx.op = op
        ctx.save_for_backward(*([result] if op.saves_result else operands))
        return result

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        # Autograd itself sums each gradient down to the shape of a broadcast operand.
        return (None, None, *ctx.op.backward(grad, *ctx.saved_tensors))
