"""The gradient of an op's kernel. It comes from the op, never from a variant's formula."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from autoselect.catalogue.definition import Definition, Function
from autoselect.pointwise.differentiable import Differentiable
from autoselect.pointwise.rehearsal import Conduct

# About what a Python autograd function adds to a forward and backward pass. A kernel that
# saves less than this would make training slower, so torch runs instead.
OVERHEAD_US = 40.0


def differentiable(
    op: Definition, run: Function, conduct: Conduct, operands: Sequence[Tensor]
) -> Function:
    backward = op.backward
    assert backward is not None

    def built_in(grad: Tensor, given: list[Any], result: Tensor | None) -> Sequence[Tensor]:
        if op.saves_result:
            return backward(grad, result)
        return backward(grad, *(grad.new_ones(()) if x is None else x for x in given))

    def users(grad: Tensor, given: list[Any], result: Tensor | None) -> Sequence[Tensor] | None:
        # Only the derivative's values were checked, not its own derivative.
        return None if torch.is_grad_enabled() else backward(grad, *given)

    # A built-in's derivative is torch's own, so it reads just what torch saves.
    gradients, reads = (built_in, conduct.saved) if op.built_in else (users, range(len(operands)))
    return Differentiable(run, gradients, reads, op.incumbent, conduct, operands)
