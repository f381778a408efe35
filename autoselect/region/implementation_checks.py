"""What an implementation must show at a caller's own shape and strides, which no probe has.

Its faults there are gross ones, such as a stride that it ignores, or a write through a pointer.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from autoselect.backends.layout import Layout
from autoselect.core.autograd import own_autograd
from autoselect.core.calls import as_results
from autoselect.core.dtypes import HALVES, dtype_name
from autoselect.core.errors import summary
from autoselect.precision import trial_data
from autoselect.precision.verdict import Verdict
from autoselect.region.implementations import Applied
from autoselect.region.tensor_subject import TensorSubject
from autoselect.selection.candidates import is_out_of_memory

# A number that is an operand may change from call to call. Nobody would write this one in.
_OTHER_NUMBER = 0.37
# Of a gradient's size. Its precision is judged on the probes.
_GROSS, _GROSS_IN_FLOAT32 = 0.1, 0.005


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


def _is_near(got: Tensor, expected: Tensor, limit: float) -> bool:
    got, expected = got.float(), expected.float()
    usual = float(expected.nan_to_num(0, 0, 0).square().mean().sqrt())
    return torch.allclose(got, expected, limit, limit * usual, equal_nan=True)


def _is_half(x: object) -> bool:
    return isinstance(x, Tensor) and dtype_name(x.dtype) in HALVES


def _fault_in_gradients(
    applied: Applied, subject: TensorSubject, noise: Sequence[Any]
) -> str | None:
    with own_autograd():
        result = applied(*(leaves := subject.leaves(noise)))
    grad: Any = trial_data.noise_like(result.new_empty(result.shape), 99, positive=False)

    def gradients(result: Tensor, leaves: Sequence[Any], given: Tensor) -> Sequence[Tensor]:
        wanted = [leaves[k] for k in subject.wanted]
        return torch.autograd.grad(result, wanted, given.to(result.dtype), materialize_grads=True)

    def originals(operands: Sequence[Any]) -> Sequence[Tensor]:
        with own_autograd():
            result = subject.region.original(*(leaves := subject.leaves(operands)))
        return gradients(result, leaves, grad)

    own = gradients(result, leaves, given := grad.clone())
    if _has_changed([grad], [given]):
        return "its backward pass overwrites the incoming gradient"
    limit = _GROSS if any(map(_is_half, [*noise, result])) else _GROSS_IN_FLOAT32
    is_right = [_is_near(*pair, limit) for pair in zip(own, originals(noise), strict=True)]
    if not all(is_right):  # Over many rows, the original's own sums drift in a 16-bit dtype.
        wider = originals([x.float() if _is_half(x) else x for x in noise])
        pairs = zip(is_right, own, wider, strict=True)
        is_right = [
            was_right or _is_near(got, expected, limit) for was_right, got, expected in pairs
        ]
    return None if all(is_right) else "its gradient is not the original's"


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
