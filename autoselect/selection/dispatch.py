"""From a new kind of call to what serves it. Ops, regions and kernels all take this path.

When anything of ours fails, the incumbent runs and one warning says why.
"""

import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

import torch

from autoselect import settings
from autoselect.errors import PostponedError, ToolchainError, summary
from autoselect.notices import AutoselectWarning, warn_once
from autoselect.selection import resolution, storage, usage
from autoselect.selection.candidates import is_out_of_memory
from autoselect.selection.subject import Choice, Subject
from autoselect.torch_internals import without_function_modes

Plan = TypeVar("Plan")
SomeSubject = TypeVar("SomeSubject", bound=Subject)

RETRY_AFTER_S = 30.0

# Everything with a `forget_plans` method, for when settings or variants change.
plan_holders: "weakref.WeakSet[Any]" = weakref.WeakSet()


def forget_all_plans() -> None:
    for holder in list(plan_holders):
        holder.forget_plans()


settings.change_listeners.append(forget_all_plans)


@contextmanager
def undisturbed() -> Iterator[None]:
    """Keeps tuning out of the caller's autograd graph, default device and function modes."""
    with torch.no_grad(), without_function_modes():
        yield


def report_fallback(what: str, error: Exception) -> bool:
    """Warn that the incumbent runs because of `error`. True if trying again later may help."""
    if isinstance(error, PostponedError) or is_out_of_memory(error):
        warn_once(f"postponed {error}", f"tuning {what} is put off: {summary(error)}")
        return True
    if isinstance(error, ToolchainError):
        warn_once("toolchain", f"{error}. Until then, everything runs as it would without us")
    else:
        warn_once(summary(error), f"{what} runs unchanged, because of {summary(error)}")
    return False


class NotNow(Exception):
    """Nothing of ours may run in this call, as while a graph is captured. The next may differ."""


class Dispatch(Generic[Plan]):
    def __init__(self, name: str, incumbent: Plan) -> None:
        self._name, self._incumbent = name, incumbent
        self._choices: dict[tuple[str, bool], Choice | None] = {}
        self._retry_at = 0.0
        self._given_up: set[str] = set()
        plan_holders.add(self)

    def forget_plans(self) -> None:
        self._choices.clear()

    def is_waiting(self) -> bool:
        """After tuning was put off."""
        return time.monotonic() < self._retry_at

    def plan(
        self,
        find_subject: Callable[[], SomeSubject | None],
        serve: Callable[[SomeSubject, Choice], Plan | None],
        must_repeat: bool = False,
    ) -> Plan | None:
        """What runs for this kind of call. None if the incumbent runs only this time.

        Either callback gives None to leave the call to the incumbent. With `must_repeat`, as
        under a checkpoint, a call that cannot be tuned now stays with the incumbent for good.
        """
        if settings.current().mode == "off":
            return self._incumbent
        subject = None
        try:
            with undisturbed():
                subject = find_subject()
                choice = subject and self._choice(subject)
                plan = serve(subject, choice) if subject and choice else None
        except NotNow:
            pass
        except AutoselectWarning:  # The user has made warnings errors.
            raise
        except Exception as error:
            if not report_fallback(self._name, error):
                return self._incumbent
            self._retry_at = time.monotonic() + RETRY_AFTER_S
        else:
            if plan is None:
                return self._incumbent
            usage.note_kernel()
            return plan
        if subject is None or not must_repeat:
            return None
        self._given_up.add(subject.key.id)
        return self._incumbent

    def _choice(self, subject: Subject) -> Choice | None:
        """None unless a candidate has won."""
        if subject.key.id in self._given_up:
            return None
        key = (subject.key.id, torch.are_deterministic_algorithms_enabled())
        if key not in self._choices:
            if self.is_waiting():
                raise NotNow
            self._choices[key] = self._resolve(subject)
        return self._choices[key]

    def _resolve(self, subject: Subject) -> Choice | None:
        try:
            choice = resolution.resolve(subject)
            if choice is None or choice.formulation is None:
                return None
            verdict = choice.formulation.vouch(choice.decision.settings)
        finally:
            subject.release()
        if settings.current().mode == "tune":
            storage.save_verdicts()
        if not verdict.passed:
            message = f"{self._name} runs unchanged at {subject.location}: its kernel gives"
            warn_once(f"site {subject.location}", f"{message} {verdict.reason}")
        return choice if verdict.passed else None
