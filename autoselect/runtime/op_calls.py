"""Which calls of an op a kernel can take."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from autoselect.backends.layout import Layout
from autoselect.catalogue.definition import Definition
from autoselect.catalogue.recording import asks_the_shape, depends_on_dtype
from autoselect.core import settings
from autoselect.core.errors import Declined, UnsupportedError, warn_once
from autoselect.core.tolerance import Tolerance
from autoselect.region import references
from autoselect.region.dry_run import OutputSpec
from autoselect.region.implementations import applicable
from autoselect.region.op_subject import OpSubject
from autoselect.region.region import region_of
from autoselect.region.tensor_subject import TensorSubject
from autoselect.region.training import TrainingSubject
from autoselect.runtime.dispatcher import Dispatcher
from autoselect.runtime.op_gradient import has_sound_derivative
from autoselect.runtime.tensor_calls import examine, tensor_dispatcher


def _never_served(op: Definition, reason: str) -> Declined:
    warn_once(f"never {op.name} {reason}", f"the op {op.name} always runs torch: {reason}")
    return Declined(reason)


def _output_spec(op: Definition, operands: Sequence[Any], layout: Layout) -> OutputSpec:
    if len(operands) != op.arity or "number" in layout.accesses:
        raise Declined("the op's kernels take tensors, and no other operands")
    if len({x.dtype for x in operands}) > 1 or not operands[0].is_floating_point():
        raise Declined("unsupported dtype: its operands must have one floating dtype")
    if op.reach == "other rows":
        raise _never_served(op, "its reference mixes rows; an op may reduce only along `dim=-1`")
    if op.reach == "several results":
        raise _never_served(op, "its reference has several results; use @autoselect on it instead")
    is_plain = layout.accesses[0] == "full" and not {"row", "scalar"} & set(layout.accesses)
    if op.reduces and not is_plain:
        raise Declined("unsupported layout: an operand of a row op is expanded")
    tensors = (None,) * len(operands)
    if not op.built_in and depends_on_dtype(op.reference, tensors, operands[0].dtype):
        raise Declined("its reference computes something else in float64, as with `finfo`")
    may_depend_on_shape = not op.built_in and asks_the_shape(op.reference, tensors)
    if may_depend_on_shape and not references.is_the_same_at(op, [x.shape for x in operands]):
        raise Declined("its reference reads the shape, and may compute something else for this one")
    spec = region_of(op, operands[0].dtype).output_spec(operands, layout.shape)
    if not spec or spec.dtype != operands[0].dtype:
        raise Declined("torch gives it another dtype or shape, as under autocast, or raises")
    if spec.written or spec.aliased or spec.earlier:
        raise _never_served(op, "its reference works in place, or returns an argument")
    return spec


def op_subject_for(
    op: Definition,
    operands: Sequence[Any],
    training: bool = False,
    tolerance: str | Tolerance | None = None,
) -> TensorSubject:
    """Raises Declined for a call that no kernel takes."""
    tolerance, spec = tolerance or settings.current().tolerance, partial(_output_spec, op, operands)
    call, _ = examine(operands, training, tolerance, op.reduces, spec)
    if training:  # A wrong derivative is worth its warning whoever wins.
        has_sound_derivative(op, operands[0])
    op = op.as_torch_has_it(call.backend.device, operands[0].dtype)
    region = region_of(op, operands[0].dtype)
    if training and op.reduces:  # torch's backward pass may be the faster, so both are raced.
        return TrainingSubject(region, call)
    if training and applicable(region, call):  # An implementation brings a backward pass too.
        with suppress(UnsupportedError):
            return TrainingSubject(region, call)
    return OpSubject(op, call)


def op_dispatcher(op: Definition) -> Dispatcher:
    return tensor_dispatcher(op.name, op.incumbent, partial(op_subject_for, op))
