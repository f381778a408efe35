"""The gradient of an op's kernel. It comes from the op, never from a variant's formula."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from autoselect.backends.protocol import LaunchSettings
from autoselect.catalogue.definition import Definition
from autoselect.core.calls import Function
from autoselect.core.errors import Declined, UnsupportedError, summary, warn_once
from autoselect.precision.derivatives import judge_derivative
from autoselect.region.built import BuiltKernel
from autoselect.region.differentiable import Differentiable
from autoselect.region.op_subject import OpSubject
from autoselect.region.training import TrainingSubject
from autoselect.runtime import guards
from autoselect.selection.subject import Choice

# About what a Python autograd function adds to a forward and backward pass. A kernel that
# saves less than this would make training slower, so torch runs instead.
OVERHEAD_US = 40.0


@functools.lru_cache(maxsize=256)
def _fault(op: Definition, dtype: torch.dtype, device: torch.device) -> str | None:
    assert op.backward is not None
    try:
        verdict = judge_derivative(op, op.backward, op.arity, dtype, device)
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


def _by_users_derivative(subject: OpSubject, run: Function) -> Function | None:
    op, operands = subject.op, subject.operands
    spec, backward = subject.region.output_spec(operands, subject.layout.shape, True), op.backward
    if spec is None or backward is None or not has_sound_derivative(op, operands[0]):
        return None

    def gradients(grad: Tensor, given: list[Any], result: object) -> Sequence[Tensor] | None:
        # Only the derivative's values were checked, not its own derivative.
        return None if torch.is_grad_enabled() else backward(grad, *given)

    reads, label = range(len(operands)), subject.region.label
    return Differentiable(run, gradients, reads, op.incumbent, spec, operands, label)


def _differentiable(
    subject: OpSubject, built: BuiltKernel, settings: LaunchSettings
) -> Function | None:
    call = subject.operands, subject.layout
    if subject.op.backward is not None:
        return _by_users_derivative(subject, subject.function(built, settings, *call))
    try:
        training = TrainingSubject(subject.region, subject.call)
    except UnsupportedError:  # A user's reference that cannot be traced.
        return None
    try:
        [trainable] = training.with_gradients([built])
        if isinstance(trainable, Exception):
            raise trainable
        is_right = training.gate_on_probes(trainable, settings).passed
        return training.function(trainable, settings, *call) if is_right else None
    finally:
        training.release()


def with_gradient(subject: OpSubject, choice: Choice) -> Function:
    """An op's winner, with a backward pass. Raises Declined if autograd must run instead."""
    decision, backend = choice.decision, subject.backend
    times = {outcome.name: outcome.time_us or 0.0 for outcome in decision.candidates}
    pays = times.get(decision.incumbent, 0.0) - times[decision.winner] >= OVERHEAD_US
    if not (pays or backend.stopwatch):
        raise Declined("its kernel saves less than an autograd function costs")
    run = _differentiable(subject, choice.built, decision.settings)
    if run is None:
        raise Declined("its gradient has no kernel that passes the gate")
    # A graph replays no Python, so there the autograd function costs nothing.
    return run if pays else guards.only_if_captured(run, subject.incumbent, backend)
