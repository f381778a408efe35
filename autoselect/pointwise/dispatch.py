"""Chooses, once per kind of call, between a kernel and the incumbent."""

import functools
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from autoselect import settings
from autoselect.backends import DEVICE_TYPES, backend_for
from autoselect.backends.layout import Argument, Layout, analyse
from autoselect.backends.protocol import Backend
from autoselect.dtypes import FLOATS, dtype_name
from autoselect.native import extension
from autoselect.notices import warn_once
from autoselect.pointwise import guards
from autoselect.pointwise.built import Built
from autoselect.pointwise.recognition import Function, Plans
from autoselect.pointwise.subject import PointwiseSubject
from autoselect.selection import resolution, storage, usage
from autoselect.selection.fallback import Retries, report_fallback
from autoselect.selection.subject import Choice
from autoselect.store.decision import Decision
from autoselect.torch_internals import may_be_checkpointed, without_function_modes

# Everything with a `forget_plans` method, for when settings or variants change.
plan_holders: "weakref.WeakSet[Any]" = weakref.WeakSet()


def forget_all_plans() -> None:
    for dispatcher in list(plan_holders):
        dispatcher.forget_plans()


settings.change_listeners.append(forget_all_plans)


@contextmanager
def undisturbed() -> Iterator[None]:
    """Keeps tuning out of the caller's autograd graph, default device and function modes."""
    with torch.no_grad(), without_function_modes():
        yield


class _Capturing(Exception):
    """A graph is being captured, so nothing of ours may run, not even a rehearsal."""


class Dispatcher(ABC):
    reduces = False

    def __init__(self, name: str, incumbent: Function) -> None:
        self.name, self.incumbent = name, incumbent
        self.plans = Plans(incumbent)
        self._choices: dict[tuple[str, bool], Choice | None] = {}
        self._retries = Retries()
        # Keys whose tuning was put off under a checkpoint, whose recomputation must run the same.
        self._left_to_incumbent: set[str] = set()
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
    ) -> Function | None:
        """What runs when a kernel has won. None if it cannot serve this call after all."""

    def forget_plans(self) -> None:
        self.plans.clear()
        self._choices.clear()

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
        if any(dtype_name(x.dtype) not in FLOATS for x in tensors):
            return None
        layout = analyse(operands, self.reduces)
        if layout is None:
            return None
        backend = backend_for(tensors[0].device)
        if not all(map(backend.can_read, tensors)):
            return None
        if backend.is_capturing():
            raise _Capturing
        extension.start_loading()
        return self.subject(backend, operands, layout, training)

    def _new_plan(self, operands: Sequence[Any], training: bool) -> Function | None:
        if settings.current().mode == "off":
            return self.incumbent
        subject = None
        try:
            with undisturbed():
                subject = self.subject_for(operands, training)
                if subject is None or (training and subject.key.id in self._left_to_incumbent):
                    return self.incumbent
                key = (subject.key.id, torch.are_deterministic_algorithms_enabled())
                if key not in self._choices:
                    if self._retries.must_wait():
                        return self._put_off(subject, training)
                    self._choices[key] = self._resolve(subject)
                choice = self._choices[key]
                if choice is None or not isinstance(choice.formulation, Built):
                    return self.incumbent
                run = self.function(
                    choice.formulation, choice.decision, operands, subject.layout, training
                )
                if run is None:
                    return self.incumbent
                usage.note_kernel()
                return self._served(run, choice.decision, subject.backend)
        except _Capturing:
            return None
        except Exception as error:
            is_worth_retrying = self._retries.worthwhile_after(self.name, error)
            return self._put_off(subject, training) if is_worth_retrying else self.incumbent

    def _put_off(self, subject: PointwiseSubject | None, training: bool) -> Function | None:
        if subject is None or not training or not may_be_checkpointed():
            return None
        self._left_to_incumbent.add(subject.key.id)
        return self.incumbent

    def _resolve(self, subject: PointwiseSubject) -> Choice | None:
        try:
            extension.load()
            choice = resolution.resolve(subject)
            if choice is None or not isinstance(choice.formulation, Built):
                return choice
            verdict = subject.vouch(choice.formulation, choice.decision.settings)
        finally:
            subject.release()
        if settings.current().mode == "tune":
            storage.save_verdicts()
        if not verdict.passed:
            message = f"{self.name} runs unchanged at {subject.location}: its kernel gives"
            warn_once(f"site {subject.location}", f"{message} {verdict.reason}")
        return choice if verdict.passed else None

    def _served(self, run: Function, decision: Decision, backend: Backend) -> Function:
        on_failure = functools.partial(report_fallback, self.name)
        run = guards.guarded(run, self.incumbent, backend, on_failure)
        if decision.captured_winner is None:
            return run
        limited = guards.only_if_captured if decision.keeps_incumbent else guards.unless_captured
        return limited(run, self.incumbent, backend)
