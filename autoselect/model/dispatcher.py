"""What stands in a rewritten graph in the place of a region."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch

from autoselect import settings
from autoselect.backends.layout import Layout
from autoselect.backends.protocol import Backend
from autoselect.dtypes import dtype_name
from autoselect.errors import UnsupportedError
from autoselect.formula import tree
from autoselect.model import pins
from autoselect.model.lone_op import LoneOp
from autoselect.op.dispatcher import OpDispatcher
from autoselect.pointwise.built import Built
from autoselect.pointwise.dispatch import Dispatcher
from autoselect.pointwise.recognition import Function
from autoselect.pointwise.rehearsal import Conduct
from autoselect.pointwise.subject import PointwiseSubject
from autoselect.region.region import Region
from autoselect.region.subject import RegionSubject
from autoselect.region.training import TrainingSubject
from autoselect.store.decision import Decision
from autoselect.tolerance import Tolerance


class RegionDispatcher(Dispatcher):
    def __init__(self, region: Region, tolerance: str | Tolerance | None) -> None:
        super().__init__(region.name, region.original)
        self.region, self.tolerance = region, tolerance
        self.reduces = region.reduces
        self._followed: dict[tuple[Region, torch.device], Region] = {}
        if op := region.lone_op:
            self._lone_op = LoneOp(region, op)
            self._as_op = OpDispatcher(op, tolerance, region.location)

    def conduct(self, operands: Sequence[Any], layout: Layout, training: bool) -> Conduct | None:
        region, destination = self.region, self.region.destination
        if destination is not None and training:
            return None
        conduct = region.rehearsals.conduct(operands, layout.shape, training)
        if conduct is None or (training and conduct.earlier):
            return None
        dtypes = [dtype_name(result.dtype) for result in conduct.results]
        if dtypes != [result.dtype for result in tree.results(region.written)]:
            return None
        return conduct if conduct.written == conduct.aliased == {destination} - {None} else None

    def subject(
        self, backend: Backend, operands: Sequence[Any], layout: Layout, training: bool
    ) -> PointwiseSubject | None:
        tolerance = self.tolerance or settings.current().tolerance
        region = self.region.under_strict if tolerance == "strict" else self.region
        conduct, destination = self.conduct(operands, layout, training), region.destination
        if conduct is None:
            return None
        if destination is not None and not layout.is_of(operands[destination]):
            return None
        strides = [result.strides_for(layout.shape) for result in conduct.results]
        if conduct.earlier and not all(map(layout.is_ordered_as, strides)):
            return None
        # A lone op shares its decisions with `ops`.
        if region.lone_op and self._lone_op.is_the_op(operands, layout, conduct, training):
            is_taken = self._as_op.conduct(operands, layout, training)
            return self._as_op.subject(backend, operands, layout, training) if is_taken else None
        if not region.axes:
            return None
        if (region, backend.device) not in self._followed:
            self._followed[region, backend.device] = region.as_torch_has_it(backend.device)
        region = self._followed[region, backend.device]
        if not training:
            return RegionSubject(region, backend, operands, layout, tolerance)
        with suppress(UnsupportedError):
            return TrainingSubject(region, backend, operands, layout, tolerance)
        return None

    def function(
        self,
        built: Built,
        decision: Decision,
        operands: Sequence[Any],
        layout: Layout,
        training: bool,
    ) -> Function | None:
        if decision.kind == "op":
            return self._as_op.function(built, decision, operands, layout, training)
        try:
            return built.plan(operands, layout, decision.settings)
        except UnsupportedError:
            return None


_shared: "weakref.WeakValueDictionary[tuple[object, ...], Dispatcher]" = (
    weakref.WeakValueDictionary()
)


def _dispatcher_for(region: Region, tolerance: str | Tolerance | None) -> Dispatcher:
    """Only sites with the very same code share plans, since a plan may be to run that code."""
    identity = (region.code.digest, region.written, region.destination, tolerance)
    dispatcher = _shared.get(identity)
    if dispatcher is None:
        dispatcher = _shared[identity] = RegionDispatcher(region, tolerance)
    return dispatcher


def region_function(
    region: Region, tolerance: str | Tolerance | None, in_parts: Function | None = None
) -> Callable[..., Any]:
    """`in_parts` runs where no kernel does. It is the same code, as several smaller regions."""
    dispatcher, original = _dispatcher_for(region, tolerance), region.original
    find_plan, no_kernel, otherwise = dispatcher.plan, dispatcher.incumbent, in_parts or original
    label, pinning = pins.RegionLabel(region.name, region.location), pins.in_force.get

    def selected_region(*operands: Any) -> Any:
        if (active := pinning()) is not None and active.keeps_original(label):
            return original(*operands)
        plan = find_plan(operands)
        return (otherwise if plan is None or plan is no_kernel else plan)(*operands)

    return selected_region
