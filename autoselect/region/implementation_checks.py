"""What an implementation must show at a caller's own shape and strides, which no probe has.

Its faults there are gross ones, such as a stride that it ignores, or a write through a pointer.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from autoselect.backends.layout import Layout
from autoselect.core.autograd import own_autograd
from autoselect.core.calls import Function, as_results
from autoselect.core.errors import summary
from autoselect.precision import trial_data
from autoselect.precision.verdict import Verdict
from autoselect.region.implementations import Applied
from autoselect.region.tensor_subject import TensorSubject
from autoselect.selection.candidates import is_out_of_memory

# A number that is an operand may change from call to call. Nobody would write this one in.
_OTHER_NUMBER = 0.37
# Of a gradient's size. Its precision is judged on the probes.
_GROSS = 0.1


def _has_changed(before: Sequence[Any], after: Sequence[Any]) -> bool:
    return any(torch.is_tensor(x) and not x.equal(y) for x, y in zip(before, after, strict=True))


def _fault_in_results(
    applied: Applied, subject: TensorSubject, operands: Sequence[Any], layout: Layout
) -> str | None:
    first, second = (as_results(applied(*operands)) for _ in range(2))
    if any(map(trial_data.overlap, first, second)):
        return "it returns the same memory each time"
    return subject.judge_sample(operands, layout, second).reason


def _fault_on_noise(
    applied: Applied, subject: TensorSubject, noise: Sequence[Any], layout: Layout
) -> str | None:
    given = [trial_data.copy_with_strides(x) if torch.is_tensor(x) else x for x in noise]
    applied(*given)
    if _has_changed(noise, given):
        return "it writes into an argument"
    return _fault_in_results(applied, subject, noise, layout)


def _is_near(got: Tensor, expected: Tensor) -> bool:
    got, expected = got.float(), expected.float()
    usual = float(expected.nan_to_num(0, 0, 0).square().mean().sqrt())
    return torch.allclose(got, expected, _GROSS, _GROSS * usual, equal_nan=True)


def _fault_in_gradients(
    applied: Applied, subject: TensorSubject, noise: Sequence[Any]
) -> str | None:
    def gradients(function: Function) -> tuple[Sequence[Tensor], bool]:
        leaves = subject.leaves(noise)
        with own_autograd():
            result = function(*leaves)
        grad: Any = trial_data.noise_like(result.new_empty(result.shape), 99, positive=False)
        wanted, given = [leaves[k] for k in subject.wanted], grad.clone()
        found = torch.autograd.grad(result, wanted, given, materialize_grads=True)
        return found, _has_changed([grad], [given])

    (own, overwrites), (expected, _) = gradients(applied), gradients(subject.region.original)
    if overwrites:
        return "its backward pass overwrites the incoming gradient"
    return None if all(map(_is_near, own, expected)) else "its gradient is not the original's"


def _fault(
    applied: Applied, subject: TensorSubject, operands: Sequence[Any], layout: Layout
) -> str | None:
    noise = subject.noise_like(operands)  # The caller's data may be all zeros.
    if fault := _fault_on_noise(applied, subject, noise, layout):
        return fault
    if subject.wanted and (fault := _fault_in_gradients(applied, subject, noise)):
        return fault
    if "number" in layout.accesses:
        others = [x if torch.is_tensor(x) else _OTHER_NUMBER for x in noise]
        if not applied.accepts(others) or _fault_in_results(applied, subject, others, layout):
            return "it is wrong for other values of a number that may change between calls"
    return _fault_in_results(applied, subject, operands, layout)


def verdict_at(
    applied: Applied, subject: TensorSubject, operands: Sequence[Any], layout: Layout
) -> Verdict:
    try:
        with torch.no_grad():
            fault = _fault(applied, subject, operands, layout)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        fault = f"it raises {summary(error)}"
    return Verdict(None, fault) if fault else Verdict(0.0)
