"""Compares a user's `derivative` with autograd of the op's reference."""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from autoselect.catalogue.definition import Definition
from autoselect.errors import summary
from autoselect.notices import warn_once
from autoselect.pointwise.rehearsal import own_autograd
from autoselect.selection import probes
from autoselect.selection.gate import conclude, flat64, worst_of
from autoselect.store.decision import Verdict

# Both sides are in float64, so this only forgives constants that were typed with few digits.
_RTOL, _ATOL = 1e-5, 1e-9
# At a kink, any slope between those of its two sides is right.
_BESIDE = 1e-9


def _autograd(op: Definition, operands: Sequence[Tensor]) -> Sequence[Tensor]:
    with own_autograd():
        leaves = [x.detach().requires_grad_() for x in operands]
        result = op.reference(*leaves)
        return torch.autograd.grad(result, leaves, torch.ones_like(result), materialize_grads=True)


def _given(op: Definition, operands: Sequence[Tensor]) -> Sequence[Tensor]:
    assert op.backward is not None
    copies = [x.clone() for x in operands]
    slopes = op.backward(torch.ones_like(operands[0]), *copies)
    if not all(map(torch.equal, copies, operands)):
        raise ValueError("it writes into its arguments, which are the caller's own tensors")
    if len(slopes) != len(operands):
        raise ValueError(f"it gives {len(slopes)} derivatives for {len(operands)} arguments")
    return slopes


def _judge(op: Definition, dtype: torch.dtype, device: torch.device) -> Verdict:
    narrow = [x.to(device, dtype) for x in probes.moderate_operands(op.arity)]
    wide = [x.cpu().double() for x in narrow]
    inputs, names = [flat64(x) for x in wide], [f"x{k}" for k in range(len(wide))]
    slopes = zip(
        _given(op, wide),
        _autograd(op, wide),
        _given(op, narrow),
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


@functools.lru_cache(maxsize=256)
def _fault(op: Definition, dtype: torch.dtype, device: torch.device) -> str | None:
    try:
        verdict = _judge(op, dtype, device)
    except Exception as error:
        return f"could not be checked against autograd of the reference ({summary(error)})"
    return verdict.reason and f"disagrees with autograd of the reference: {verdict.reason}"


def has_sound_derivative(op: Definition, operand: Tensor) -> bool:
    """For operands of this dtype and device. Warns of one that is given but wrong."""
    if op.backward is None:
        return False
    if fault := _fault(op, operand.dtype, operand.device):
        message = f"the derivative of {op.name} is not used, because it {fault}"
        warn_once(f"derivative {op!r}", message)
    return fault is None
