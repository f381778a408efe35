"""What stands in a rewritten graph in the place of a region."""

import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch

from autoselect import settings
from autoselect.backends.layout import Argument, Layout
from autoselect.backends.protocol import Backend
from autoselect.errors import UnsupportedError
from autoselect.formula import tree
from autoselect.formula.program import Program
from autoselect.model import pins
from autoselect.model.subject import Region, RegionSubject
from autoselect.model.training import TrainingSubject
from autoselect.op.dispatcher import OpDispatcher
from autoselect.pointwise.built import Built
from autoselect.pointwise.dispatch import Dispatcher
from autoselect.pointwise.recognition import Function
from autoselect.pointwise.subject import PointwiseSubject
from autoselect.store.decision import Decision
from autoselect.tolerance import Tolerance

# The gate checks whole rows in float64, so this bounds its memory.
MAX_SUMMED_ROW = 2**20


class RegionDispatcher(Dispatcher):
    def __init__(self, region: Region, tolerance: str | Tolerance | None) -> None:
        super().__init__(region.name, region.original)
        self.region, self.tolerance = region, tolerance
        self.reduces = Program(region.written, ()).reduces

    def subject(
        self, backend: Backend, operands: Sequence[Any], layout: Layout, training: bool
    ) -> PointwiseSubject | None:
        region, tolerance = self.region, self.tolerance or settings.current().tolerance
        if layout.reduces and layout.columns > MAX_SUMMED_ROW:
            return None
        if region.destination is not None and (
            training or not layout.is_of(operands[region.destination])
        ):
            return None
        if not training:
            return RegionSubject(region, backend, operands, layout, tolerance)
        with suppress(UnsupportedError):
            return TrainingSubject(region, backend, operands, layout, tolerance)
        return None

    def function(
        self,
        built: Built,
        decision: Decision,
        operands: Sequence[Argument],
        layout: Layout,
        training: bool,
    ) -> Function:
        try:
            run = built.plan(operands, layout, decision.settings)
        except UnsupportedError:
            return self.incumbent
        destination = self.region.destination
        if destination is None or len(operands) == 1:
            return run

        def unless_aliased(*given: Any) -> torch.Tensor:
            """A view of the destination would see it half written."""
            storages = [
                x.untyped_storage().data_ptr() for x in given if isinstance(x, torch.Tensor)
            ]
            aliased = storages.count(given[destination].untyped_storage().data_ptr()) > 1
            return (self.incumbent if aliased else run)(*given)

        return unless_aliased


_shared: "weakref.WeakValueDictionary[tuple[object, ...], Dispatcher]" = (
    weakref.WeakValueDictionary()
)


def _dispatcher_for(region: Region, tolerance: str | Tolerance | None) -> Dispatcher:
    """Equal regions share their plans. A lone op shares its decisions with `ops`."""
    identity = (region.written, region.spelling, region.destination, tolerance)
    dispatcher = _shared.get(identity)
    if dispatcher is None:
        root = region.written
        plain_inputs = tuple(tree.argument(k, root.dtype) for k in range(region.operands))
        if root.op == "site" and root.args == plain_inputs and region.destination is None:
            dispatcher = OpDispatcher(root.value, tolerance, region.location)
        else:
            dispatcher = RegionDispatcher(region, tolerance)
        _shared[identity] = dispatcher
    return dispatcher


def region_function(region: Region, tolerance: str | Tolerance | None) -> Function:
    plan, original = _dispatcher_for(region, tolerance).plan, region.original
    label, overseer = pins.RegionLabel(region.name, region.location), pins.overseer.get

    def selected_region(*operands: Any) -> torch.Tensor:
        if (active := overseer()) is not None and active.keeps_original(label):
            return original(*operands)
        return (plan(operands) or original)(*operands)

    return selected_region
