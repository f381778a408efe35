"""Chooses, once per kind of call, between a kernel and the incumbent."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch

from autoselect.backends import DEVICE_TYPES, backend_for
from autoselect.backends.layout import Argument, Layout, analyse
from autoselect.backends.protocol import Backend
from autoselect.dtypes import FLOATS, dtype_name
from autoselect.native import extension
from autoselect.pointwise import guards
from autoselect.pointwise.built import Built
from autoselect.pointwise.recognition import Function, Plans
from autoselect.pointwise.rehearsal import Conduct
from autoselect.pointwise.subject import PointwiseSubject
from autoselect.selection.dispatch import Dispatch, NotNow, plan_holders, report_fallback
from autoselect.selection.subject import Choice
from autoselect.store.decision import Decision
from autoselect.torch_internals import may_be_checkpointed

# The gate checks whole rows in float64, so this bounds its memory.
MAX_REDUCED_ROW = 2**20


class Dispatcher(ABC):
    reduces = False

    def __init__(self, name: str, incumbent: Function) -> None:
        self.name, self.incumbent = name, incumbent
        self.plans = Plans(incumbent)
        self._dispatch = Dispatch(name, incumbent)
        plan_holders.add(self)

    @abstractmethod
    def conduct(
        self, operands: Sequence[Argument], layout: Layout, training: bool
    ) -> Conduct | None:
        """Of the incumbent. None if this call is not one to accelerate."""

    @abstractmethod
    def subject(
        self, backend: Backend, operands: Sequence[Argument], layout: Layout, training: bool
    ) -> PointwiseSubject | None:
        """For a call that has a `conduct`."""

    @abstractmethod
    def function(
        self,
        built: Built,
        decision: Decision,
        operands: Sequence[Argument],
        layout: Layout,
        training: bool,
    ) -> Function | None:
        """What runs when a kernel has won. None if it cannot serve this call after all."""

    def forget_plans(self) -> None:
        self.plans.clear()

    def plan(self, operands: tuple[Any, ...]) -> Function | None:
        """None where the incumbent runs this time, but the next call may be different."""
        return self.plans.find(operands, self._new_plan)

    def subject_for(
        self, operands: Sequence[Any], training: bool = False
    ) -> PointwiseSubject | None:
        tensors = [x for x in operands if isinstance(x, torch.Tensor)]
        devices = {x.device for x in tensors}
        if len(devices) != 1 or tensors[0].device.type not in DEVICE_TYPES:
            return None
        if any(dtype_name(x.dtype) not in (*FLOATS, "bool") for x in tensors):
            return None
        layout = analyse(operands, self.reduces)
        if layout is None or (layout.reduces and layout.columns > MAX_REDUCED_ROW):
            return None
        backend = backend_for(tensors[0].device)
        if not all(map(backend.can_read, tensors)):
            return None
        if backend.is_capturing():
            raise NotNow
        extension.start_loading()
        if (conduct := self.conduct(operands, layout, training)) is None:
            return None
        # In the order of the result, if that can be done, so that the result needs no copying.
        layout = analyse(operands, self.reduces, conduct.strides_for(layout.shape)) or layout
        return self.subject(backend, operands, layout, training)

    def _new_plan(self, operands: Sequence[Any], training: bool) -> Function | None:
        def serve(subject: PointwiseSubject, choice: Choice) -> Function | None:
            assert isinstance(choice.formulation, Built)
            extension.load()
            built, decision = choice.formulation, choice.decision
            run = self.function(built, decision, operands, subject.layout, training)
            return run and self._served(run, decision, subject.backend)

        # A checkpoint's recomputation must run what its first pass ran.
        must_repeat = training and may_be_checkpointed()
        return self._dispatch.plan(lambda: self.subject_for(operands, training), serve, must_repeat)

    def _served(self, run: Function, decision: Decision, backend: Backend) -> Function:
        on_failure = functools.partial(report_fallback, self.name)
        run = guards.guarded(run, self.incumbent, backend, on_failure)
        if decision.captured_winner is None:
            return run
        limited = guards.only_if_captured if decision.keeps_incumbent else guards.unless_captured
        return limited(run, self.incumbent, backend)
