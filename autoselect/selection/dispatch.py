"""From a new kind of call to what serves it. Ops, regions and kernels all take this path.

When anything of ours fails, the incumbent runs and one warning says why.
"""

import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Generic, TypeVar

import numpy as np
import torch

from autoselect import settings
from autoselect.errors import Declined, PostponedError, ToolchainError, summary
from autoselect.notices import AutoselectWarning, warn_once
from autoselect.selection import forks, reasons, resolution, storage, usage
from autoselect.selection.candidates import is_out_of_memory
from autoselect.selection.subject import Choice, Subject
from autoselect.selection.tally import Account
from autoselect.torch_internals import may_be_checkpointed, without_function_modes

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
    """Keeps tuning out of the caller's autograd graph, default device, modes and NaN checks."""
    with ExitStack() as stack:
        # The switch is process-wide. Outside a checkpoint, no gradient is tuned while it is on.
        if torch.is_anomaly_enabled() and may_be_checkpointed():
            stack.enter_context(torch.autograd.set_detect_anomaly(False))
        for context in (torch.no_grad(), without_function_modes(), np.errstate(all="ignore")):
            stack.enter_context(context)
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
        #: The candidate that has won, or why none has.
        self._choices: dict[tuple[str, bool], Choice | str] = {}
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
        find_subject: Callable[[], SomeSubject],
        serve: Callable[[SomeSubject, Choice], Plan],
        must_repeat: bool = False,
    ) -> tuple[Plan | None, Account]:
        """What runs for this kind of call, and why. None if the incumbent runs only this time.

        Either callback raises Declined to leave the call to the incumbent. With `must_repeat`, as
        under a checkpoint, a call that cannot be tuned now stays with the incumbent for good.
        """
        if settings.current().mode == "off":
            return self._incumbent, Account(reasons.OFF)
        if forks.is_stranded():
            return self._incumbent, Account(reasons.STRANDED)
        subject = None
        try:
            with undisturbed(), forks.preparing():
                subject = find_subject()
                choice = self._choice(subject)
                plan = serve(subject, choice)
        except Declined as reason:
            return self._incumbent, Account(str(reason))
        except NotNow as reason:
            account = Account(str(reason))
        except AutoselectWarning:  # The user has made warnings errors.
            raise
        except Exception as error:
            if not report_fallback(self._name, error):
                return self._incumbent, Account(f"autoselect failed: {summary(error)}")
            self._retry_at = time.monotonic() + RETRY_AFTER_S
            account = Account(f"tuning was put off: {summary(error)}")
        else:
            usage.note_kernel()
            decision = choice.decision
            reason_for_none = reasons.for_loss(decision) if decision.keeps_incumbent else None
            return plan, Account(reason_for_none, decision)
        if subject is None or not must_repeat:
            return None, account
        self._given_up.add(subject.key.id)
        return self._incumbent, account

    def _choice(self, subject: Subject) -> Choice:
        """Raises Declined unless a candidate has won."""
        if subject.key.id in self._given_up:
            raise Declined(reasons.GIVEN_UP)
        key = (subject.key.id, torch.are_deterministic_algorithms_enabled())
        if key not in self._choices:
            if self.is_waiting():
                raise NotNow(reasons.WAITING)
            self._choices[key] = self._resolve(subject)
        if isinstance(choice := self._choices[key], str):
            raise Declined(choice)
        return choice

    def _resolve(self, subject: Subject) -> Choice | str:
        try:
            choice = resolution.resolve(subject)
            if choice is None:
                return reasons.for_miss(subject.key)
            if choice.formulation is None:
                return reasons.for_loss(choice.decision)
            verdict = choice.formulation.vouch(choice.decision.settings)
        finally:
            subject.release()
        if settings.current().mode == "tune":
            storage.save_verdicts()
        if verdict.passed:
            return choice
        message = f"{self._name} runs unchanged at {subject.location}: its kernel gives"
        warn_once(f"site {subject.location}", f"{message} {verdict.reason}")
        return f"the gate rejected its kernel at this site: {verdict.reason}"
