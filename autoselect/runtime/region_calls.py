"""Which calls of a region a kernel can take."""

import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from autoselect.backends.layout import Layout
from autoselect.core import settings
from autoselect.core.dtypes import dtype_name
from autoselect.core.errors import Declined, UnsupportedError
from autoselect.core.tolerance import Tolerance
from autoselect.formula import tree
from autoselect.region.dry_run import OutputSpec
from autoselect.region.region import Region
from autoselect.region.subject import RegionSubject
from autoselect.region.tensor_subject import TensorSubject
from autoselect.region.training import TrainingSubject
from autoselect.runtime.dispatcher import Dispatcher
from autoselect.runtime.lone_op import LoneOp
from autoselect.runtime.op_calls import op_subject_for
from autoselect.runtime.tensor_calls import examine, tensor_dispatcher


class _RegionCalls:
    def __init__(self, region: Region, tolerance: str | Tolerance | None) -> None:
        self._region, self._tolerance = region, tolerance
        self._followed: dict[tuple[Region, torch.device], Region] = {}
        self._lone_op = region.lone_op and LoneOp(region, region.lone_op)

    def _output_spec(self, operands: Sequence[Any], training: bool, layout: Layout) -> OutputSpec:
        region = self._region
        if region.destinations and training:
            raise Declined("it writes in place, and needs a gradient")
        spec = region.output_spec(operands, layout.shape, training)
        if spec is None or (training and spec.earlier):
            raise Declined("its own code raises here, or its results are not one kernel's")
        dtypes = [dtype_name(result.dtype) for result in spec.results]
        if dtypes != [result.dtype for result in tree.results(region.written)]:
            raise Declined("torch gives it another dtype than it had when it was traced")
        if not spec.written == spec.aliased == set(region.destinations.values()):
            raise Declined("its result shares memory with an operand")
        return spec

    def subject_for(self, operands: Sequence[Any], training: bool) -> TensorSubject:
        tolerance = self._tolerance or settings.current().tolerance
        region = self._region.under_strict if tolerance == "strict" else self._region
        output_spec = partial(self._output_spec, operands, training)
        call, spec = examine(operands, training, tolerance, region.reduces, output_spec)
        layout, device = call.layout, call.backend.device
        if not all(layout.is_of(operands[k]) for k in region.destinations.values()):
            raise Declined("unsupported layout: it writes into a tensor that is not dense")
        strides = [result.strides_for(layout) for result in spec.results]
        if spec.earlier and not all(map(layout.is_ordered_as, strides)):
            raise Declined("unsupported layout: its results are in different orders")
        # A lone op shares its decisions with `ops`.
        if self._lone_op and self._lone_op.is_the_op(operands, layout, spec, training):
            subject = op_subject_for(self._lone_op.op, operands, training, tolerance)
            subject.location = region.location
            return subject
        if (region, device) not in self._followed:
            self._followed[region, device] = region.as_torch_has_it(device)
        if not training:
            return RegionSubject(self._followed[region, device], call)
        try:
            return TrainingSubject(self._followed[region, device], call)
        except UnsupportedError as error:
            raise Declined(f"its gradient is left to autograd: {error}") from None


_shared: "weakref.WeakValueDictionary[tuple[object, ...], Dispatcher]" = (
    weakref.WeakValueDictionary()
)


def dispatcher_for(region: Region, tolerance: str | Tolerance | None) -> Dispatcher:
    """Only call sites with the very same code share plans, since a plan may be to run that code."""
    identity = (region.code.digest, region.written, region.extent, region.private, tolerance)
    dispatcher = _shared.get(identity)
    if dispatcher is None:
        subject_for = _RegionCalls(region, tolerance).subject_for
        dispatcher = _shared[identity] = tensor_dispatcher(
            region.name, region.original, subject_for
        )
    return dispatcher
