"""What stands in a rewritten graph in the place of a region."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from autoselect import settings
from autoselect.backends.layout import Layout
from autoselect.backends.protocol import Backend
from autoselect.dtypes import dtype_name
from autoselect.errors import Declined, UnsupportedError
from autoselect.formula import tree
from autoselect.model import pins, places
from autoselect.model.lone_op import LoneOp
from autoselect.op.dispatcher import OpDispatcher
from autoselect.pointwise.built import Built
from autoselect.pointwise.dispatch import Dispatcher, elements_of
from autoselect.pointwise.recognition import Function
from autoselect.pointwise.rehearsal import Conduct
from autoselect.pointwise.subject import PointwiseSubject
from autoselect.region.region import Region
from autoselect.region.subject import RegionSubject
from autoselect.region.training import TrainingSubject
from autoselect.selection import tally
from autoselect.selection.tally import Account, Place
from autoselect.store.decision import Decision
from autoselect.tolerance import Tolerance

_PINNED = Account("`verify` sent it back to the original")


class RegionDispatcher(Dispatcher):
    def __init__(self, region: Region, tolerance: str | Tolerance | None) -> None:
        super().__init__(region.name, region.original)
        self.region, self.tolerance = region, tolerance
        self.reduces = region.reduces
        self._followed: dict[tuple[Region, torch.device], Region] = {}
        if op := region.lone_op:
            self._lone_op = LoneOp(region, op)
            self._as_op = OpDispatcher(op, tolerance, region.location)

    def conduct(self, operands: Sequence[Any], layout: Layout, training: bool) -> Conduct:
        region, destination = self.region, self.region.destination
        if destination is not None and training:
            raise Declined("it writes in place, and needs a gradient")
        conduct = region.rehearsals.conduct(operands, layout.shape, training)
        if conduct is None or (training and conduct.earlier):
            raise Declined("its own code raises here, or its results are not one kernel's")
        dtypes = [dtype_name(result.dtype) for result in conduct.results]
        if dtypes != [result.dtype for result in tree.results(region.written)]:
            raise Declined("torch gives it another dtype than it had when it was traced")
        if not conduct.written == conduct.aliased == {destination} - {None}:
            raise Declined("its result shares memory with an operand")
        return conduct

    def subject(
        self, backend: Backend, operands: Sequence[Any], layout: Layout, training: bool
    ) -> PointwiseSubject:
        tolerance = self.tolerance or settings.current().tolerance
        region = self.region.under_strict if tolerance == "strict" else self.region
        conduct, destination = self.conduct(operands, layout, training), region.destination
        if destination is not None and not layout.is_of(operands[destination]):
            raise Declined("unsupported layout: it writes into a tensor that is not dense")
        strides = [result.strides_for(layout.shape) for result in conduct.results]
        if conduct.earlier and not all(map(layout.is_ordered_as, strides)):
            raise Declined("unsupported layout: its results are in different orders")
        # A lone op shares its decisions with `ops`.
        if region.lone_op and self._lone_op.is_the_op(operands, layout, conduct, training):
            self._as_op.conduct(operands, layout, training)
            return self._as_op.subject(backend, operands, layout, training)
        if not region.axes:
            raise Declined("there is no other way to write it")
        if (region, backend.device) not in self._followed:
            self._followed[region, backend.device] = region.as_torch_has_it(backend.device)
        region = self._followed[region, backend.device]
        if not training:
            return RegionSubject(region, backend, operands, layout, tolerance)
        try:
            return TrainingSubject(region, backend, operands, layout, tolerance)
        except UnsupportedError as error:
            raise Declined(f"its gradient is left to autograd: {error}") from None

    def function(
        self,
        built: Built,
        decision: Decision,
        operands: Sequence[Any],
        layout: Layout,
        training: bool,
    ) -> Function:
        if decision.kind == "op":
            return self._as_op.function(built, decision, operands, layout, training)
        try:
            return built.plan(operands, layout, decision.settings)
        except UnsupportedError as error:
            raise Declined(str(error)) from None


_shared: "weakref.WeakValueDictionary[tuple[object, ...], Dispatcher]" = (
    weakref.WeakValueDictionary()
)


def dispatcher_for(region: Region, tolerance: str | Tolerance | None) -> Dispatcher:
    """Only sites with the very same code share plans, since a plan may be to run that code."""
    identity = (region.code.digest, region.written, region.destination, tolerance)
    dispatcher = _shared.get(identity)
    if dispatcher is None:
        dispatcher = _shared[identity] = RegionDispatcher(region, tolerance)
    return dispatcher


def region_function(
    region: Region,
    tolerance: str | Tolerance | None,
    place: Place,
    in_parts: Function | None = None,
    credit: Account | None = None,
) -> Callable[..., Any]:
    """`in_parts` runs where no kernel does. It is the same code, as several smaller regions.

    `credit` is what `explain` is told of the kernel, if it runs in the place of other than torch.
    """
    dispatcher, original = dispatcher_for(region, tolerance), region.original
    find_plan, no_kernel, otherwise = dispatcher.plan, dispatcher.incumbent, in_parts or original
    label, pinning = pins.RegionLabel(region.name, region.location), pins.in_force.get

    def record(operands: tuple[Any, ...]) -> None:
        account = dispatcher.account(operands)
        account = account if account.reason else credit or account
        places.record(place, account, elements_of(operands))

    def selected_region(*operands: Any) -> Any:
        if (active := pinning()) is not None and active.keeps_original(label):
            if tally.active:
                places.record(place, _PINNED)
            return original(*operands)
        plan = find_plan(operands)
        if tally.active and tally.is_listening():
            record(operands)
        return (otherwise if plan is None or plan is no_kernel else plan)(*operands)

    return selected_region
