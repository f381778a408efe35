"""Chooses, once per kind of call, between a kernel and the incumbent."""

import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from autoselect import settings
from autoselect.backends import DEVICE_TYPES, backend_for
from autoselect.backends.layout import Argument, Layout, analyse
from autoselect.backends.protocol import Backend
from autoselect.dtypes import FLOATS, dtype_name
from autoselect.notices import AutoselectWarning
from autoselect.pointwise.plan import signature
from autoselect.pointwise.subject import Built, PointwiseSubject
from autoselect.selection import resolution
from autoselect.selection.resolution import Choice
from autoselect.store.decision import Decision

Function = Callable[..., torch.Tensor]

MAX_PLANS = 4096
RETRY_AFTER_S = 30.0

# Everything with a `forget_plans` method, for when settings or variants change.
plan_holders: "weakref.WeakSet[Any]" = weakref.WeakSet()


def forget_all_plans() -> None:
    for dispatcher in list(plan_holders):
        dispatcher.forget_plans()


settings.change_listeners.append(forget_all_plans)


@contextmanager
def undisturbed() -> Iterator[None]:
    """Keeps tuning out of the caller's autograd graph, default device and function modes."""
    with torch.no_grad(), torch._C.DisableTorchFunction():
        yield


class Dispatcher(ABC):
    name: str
    incumbent: Function
    reduces = False

    def __init__(self) -> None:
        self.plans: dict[tuple[Any, ...], Function] = {}
        self._choices: dict[str, Choice | None] = {}
        self._retry_at = 0.0
        plan_holders.add(self)

    @abstractmethod
    def subject(
        self, backend: Backend, operands: Sequence[Argument], layout: Layout, training: bool
    ) -> PointwiseSubject | None:
        """None if this call is not one to accelerate."""

    @abstractmethod
    def function(
        self,
        built: Built,
        decision: Decision,
        operands: Sequence[Argument],
        layout: Layout,
        training: bool,
    ) -> Function:
        """What runs when a kernel has won."""

    def incumbent_won(self, operands: Sequence[Any]) -> None:  # noqa: B027
        """A chance to recognise such calls more cheaply."""

    def forget_plans(self) -> None:
        self.plans.clear()
        self._choices.clear()

    def plan(self, operands: Sequence[Any]) -> Function | None:
        """None where the incumbent runs this time, but the next call may be different."""
        call = signature(operands)
        if call is None:
            return None
        plan = self.plans.get(call)
        if plan is None:
            plan = self._new_plan(operands, training=call[-1])
            if plan is not None:
                if len(self.plans) >= MAX_PLANS:
                    self.plans.clear()
                self.plans[call] = plan
        return plan

    def subject_for(
        self, operands: Sequence[Any], training: bool = False
    ) -> PointwiseSubject | None:
        tensors = [x for x in operands if isinstance(x, torch.Tensor)]
        devices = {x.device for x in tensors}
        if len(devices) != 1 or tensors[0].device.type not in DEVICE_TYPES:
            return None
        if any(dtype_name(x.dtype) not in FLOATS or any(getattr(x, "names", ())) for x in tensors):
            return None
        layout = analyse(operands, self.reduces)
        if layout is None:
            return None
        backend = backend_for(tensors[0].device)
        if not all(map(backend.can_read, tensors)):
            return None
        return self.subject(backend, operands, layout, training)

    def _new_plan(self, operands: Sequence[Any], training: bool) -> Function | None:
        if settings.current().mode == "off":
            return self.incumbent
        try:
            with undisturbed():
                subject = self.subject_for(operands, training)
                if subject is None:
                    return self.incumbent
                key = subject.key.id
                if subject.backend.is_capturing():
                    return None
                if key not in self._choices and time.monotonic() < self._retry_at:
                    return None
                choice = self._choices[key] if key in self._choices else self._resolve(subject)
                if choice is None:
                    return self.incumbent
                if not isinstance(choice.formulation, Built):
                    self.incumbent_won(operands)
                    return self.incumbent
                run = self.function(
                    choice.formulation, choice.decision, operands, subject.layout, training
                )
                return self._guarded(run, subject.backend)
        except AutoselectWarning:  # The user has made warnings errors.
            raise
        except Exception as error:
            if resolution.report_fallback(self.name, error):
                self._retry_at = time.monotonic() + RETRY_AFTER_S
                return None
            return self.incumbent

    def _resolve(self, subject: PointwiseSubject) -> Choice | None:
        try:
            choice = self._choices[subject.key.id] = resolution.resolve(subject)
        finally:
            subject.release()
        return choice

    def _guarded(self, run: Function, backend: Backend) -> Function:
        """On a device, storage formats vary under one signature, and a launch may compile."""
        if backend.launch_is_certain or run is self.incumbent:
            return run

        def guarded(*operands: Any) -> torch.Tensor:
            if all(backend.can_read(x) for x in operands if isinstance(x, torch.Tensor)):
                try:
                    return run(*operands)
                except Exception as error:
                    resolution.report_fallback(self.name, error)
            return self.incumbent(*operands)

        return guarded
