"""Compares a user's `derivative` with autograd of the op's reference."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from autoselect.core.autograd import own_autograd
from autoselect.precision import probes
from autoselect.precision.comparison import conclude, flat64
from autoselect.precision.op_rule import Specification
from autoselect.precision.verdict import Verdict, worst_of

# Called as backward(grad, *operands), it gives one gradient for each argument.
GivenBackward = Callable[..., Sequence[Tensor]]
# Both sides are in float64, so this only forgives constants that were typed with few digits.
_RTOL, _ATOL = 1e-5, 1e-9
# At a kink, any slope between those of its two sides is right.
_BESIDE = 1e-9


def _autograd(op: Specification, operands: Sequence[Tensor]) -> Sequence[Tensor]:
    with own_autograd():
        leaves = [x.detach().requires_grad_() for x in operands]
        result = op.reference(*leaves)
        return torch.autograd.grad(result, leaves, torch.ones_like(result), materialize_grads=True)


def _given(backward: GivenBackward, operands: Sequence[Tensor]) -> Sequence[Tensor]:
    copies = [x.clone() for x in operands]
    slopes = backward(torch.ones_like(operands[0]), *copies)
    if not all(map(torch.equal, copies, operands)):
        raise ValueError("it writes into its arguments, which are the caller's own tensors")
    if len(slopes) != len(operands):
        raise ValueError(f"it gives {len(slopes)} derivatives for {len(operands)} arguments")
    return slopes


def judge_derivative(
    op: Specification, backward: GivenBackward, arity: int, dtype: torch.dtype, device: torch.device
) -> Verdict:
    narrow = [x.to(device, dtype) for x in probes.moderate_operands(arity)]
    wide = [x.cpu().double() for x in narrow]
    inputs, names = [flat64(x) for x in wide], [f"x{k}" for k in range(len(wide))]
    slopes = zip(
        _given(backward, wide),
        _autograd(op, wide),
        _given(backward, narrow),
        _autograd(op, narrow),
        strict=True,
    )
    verdicts = []
    for k, four in enumerate(slopes):
        got, true, got_narrow, true_narrow = map(flat64, four)
        moved = [[*wide[:k], wide[k] + step, *wide[k + 1 :]] for step in (-_BESIDE, _BESIDE)]
        around = np.stack([true, *(flat64(_autograd(op, operands)[k]) for operands in moved)])
        with np.errstate(all="ignore"):
            off = np.abs(got - np.clip(got, np.fmin.reduce(around), np.fmax.reduce(around)))
            errors = np.nan_to_num(off / (_ATOL + _RTOL * np.abs(true)), nan=np.inf, posinf=np.inf)
        errors[~np.isfinite(true)] = 0
        overflows = np.isfinite(true) & np.isfinite(true_narrow) & ~np.isfinite(got_narrow)
        verdicts.append(conclude(errors, got, true, inputs, names))
        verdicts.append(conclude(np.where(overflows, np.inf, 0), got_narrow, true, inputs, names))
    return worst_of(verdicts)
