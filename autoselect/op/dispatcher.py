"""Which calls of an op are accelerated."""

from collections.abc import Sequence
from typing import Any

import torch

from autoselect import settings
from autoselect.backends.layout import Layout
from autoselect.backends.protocol import Backend
from autoselect.callers import users_line
from autoselect.catalogue.definition import Definition, Function
from autoselect.catalogue.recording import depends_on_dtype
from autoselect.catalogue.subject import OpSubject
from autoselect.dtypes import dtype_name
from autoselect.errors import Declined
from autoselect.op import gradient
from autoselect.op.derivative_check import has_sound_derivative
from autoselect.op.traced import TracedSubject
from autoselect.pointwise import guards
from autoselect.pointwise.built import Built
from autoselect.pointwise.dispatch import Dispatcher, elements_of
from autoselect.pointwise.rehearsal import Conduct
from autoselect.pointwise.subject import PointwiseSubject
from autoselect.region.region import region_of
from autoselect.region.training import TrainingSubject
from autoselect.selection import tally
from autoselect.selection.tally import Place
from autoselect.store.decision import Decision
from autoselect.tolerance import Tolerance


class OpDispatcher(Dispatcher):
    def __init__(
        self, op: Definition, tolerance: str | Tolerance | None = None, location: str | None = None
    ) -> None:
        super().__init__(op.name, op.incumbent)
        self._tolerance, self._location = tolerance, location
        self.op, self.reduces = op, op.reduces

    def plan(self, operands: tuple[Any, ...]) -> Function | None:
        plan = self.plans.find(operands, self._new_plan)
        if tally.active and tally.is_listening():
            place = Place(self.name, location=users_line())
            tally.record(place, self.account(operands), elements_of(operands))
        return plan

    def conduct(self, operands: Sequence[Any], layout: Layout, training: bool) -> Conduct:
        if len(operands) != self.op.arity or "number" in layout.accesses:
            raise Declined("the op's kernels take tensors, and no other operands")
        if len({x.dtype for x in operands}) > 1 or not operands[0].is_floating_point():
            raise Declined("unsupported dtype: its operands must have one floating dtype")
        is_plain = layout.accesses[0] == "full" and not {"row", "scalar"} & set(layout.accesses)
        if self.op.reduces and not is_plain:
            raise Declined("unsupported layout: an operand of a row op is expanded")
        tensors = (None,) * len(operands)
        if not self.op.built_in and depends_on_dtype(self.op.reference, tensors, operands[0].dtype):
            raise Declined("its reference computes something else in float64, as with `finfo`")
        conduct = self.op.conduct(operands, layout.shape)
        if not conduct or conduct.dtype != operands[0].dtype:
            raise Declined("torch gives it another dtype or shape, as under autocast, or raises")
        if conduct.written or conduct.aliased or conduct.earlier:
            raise Declined("its reference works in place, or gives more than one new tensor")
        return conduct

    def subject(
        self, backend: Backend, operands: Sequence[Any], layout: Layout, training: bool
    ) -> PointwiseSubject:
        if training:  # A wrong derivative is worth its warning whoever wins.
            has_sound_derivative(self.op, operands[0])
        tolerance = self._tolerance or settings.current().tolerance
        op = self.op.as_torch_has_it(backend.device, operands[0].dtype)
        subject: PointwiseSubject
        if training and op.reduces:  # torch's backward pass may be the faster, so both are raced.
            region = region_of(op, dtype_name(operands[0].dtype))
            subject = TrainingSubject(region, backend, operands, layout, tolerance)
        else:
            kind = OpSubject if op.variants else TracedSubject
            subject = kind(op, backend, operands, layout, tolerance)
        subject.location = self._location
        return subject

    def function(
        self,
        built: Built,
        decision: Decision,
        operands: Sequence[torch.Tensor],  # type: ignore[override]
        layout: Layout,
        training: bool,
    ) -> Function:
        if not training or self.op.reduces:
            return built.plan(operands, layout, decision.settings)
        times = {outcome.name: outcome.time_us or 0.0 for outcome in decision.candidates}
        saved_us = times.get(decision.incumbent, 0.0) - times[decision.winner]
        pays, backend = saved_us >= gradient.OVERHEAD_US, built.subject.backend
        if not (pays or backend.stopwatch):
            raise Declined("its kernel saves less than an autograd function costs")
        run = gradient.differentiable(built, decision.settings, operands, layout)
        if run is None:
            raise Declined("its gradient has no kernel that passes the gate")
        # A graph replays no Python, so there the autograd function costs nothing.
        return run if pays else guards.only_if_captured(run, self.incumbent, backend)
