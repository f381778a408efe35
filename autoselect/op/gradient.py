"""The gradient of an op's kernel. It comes from the op, never from a variant's formula."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from autoselect.backends.layout import Layout
from autoselect.backends.protocol import LaunchSettings
from autoselect.catalogue.subject import OpSubject
from autoselect.dtypes import dtype_name
from autoselect.errors import UnsupportedError
from autoselect.op.derivative_check import has_sound_derivative
from autoselect.pointwise.built import Built
from autoselect.pointwise.differentiable import Differentiable
from autoselect.pointwise.recognition import Function
from autoselect.region.region import region_of
from autoselect.region.training import TrainingSubject

# About what a Python autograd function adds to a forward and backward pass. A kernel that
# saves less than this would make training slower, so torch runs instead.
OVERHEAD_US = 40.0


def _by_users_derivative(
    subject: OpSubject, run: Function, operands: Sequence[Tensor], layout: Layout
) -> Function | None:
    op = subject.op
    conduct, backward = op.conduct(operands, layout.shape, training=True), op.backward
    if conduct is None or backward is None or not has_sound_derivative(op, operands[0]):
        return None

    def gradients(grad: Tensor, given: list[Any], result: object) -> Sequence[Tensor] | None:
        # Only the derivative's values were checked, not its own derivative.
        return None if torch.is_grad_enabled() else backward(grad, *given)

    return Differentiable(run, gradients, range(len(operands)), op.incumbent, conduct, operands)


def differentiable(
    built: Built, settings: LaunchSettings, operands: Sequence[Tensor], layout: Layout
) -> Function | None:
    """An op's winner, with a backward pass. None if autograd of the incumbent must run instead."""
    subject = built.subject
    assert isinstance(subject, OpSubject)
    if subject.op.backward is not None:
        run = built.plan(operands, layout, settings)
        return _by_users_derivative(subject, run, operands, layout)
    region = region_of(subject.op, dtype_name(operands[0].dtype))
    try:
        training = TrainingSubject(region, subject.backend, operands, layout, subject.tolerance)
    except UnsupportedError:  # A user's reference that cannot be traced.
        return None
    try:
        [trainable] = training.with_gradients([built])
        if isinstance(trainable, Exception):
            raise trainable
        is_right = trainable.vouch(settings).passed
        return trainable.plan(operands, layout, settings) if is_right else None
    finally:
        training.release()
