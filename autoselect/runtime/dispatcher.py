"""The dispatcher, which finds what serves a call of an op, a region or a kernel.

When anything of ours fails, the incumbent runs and one warning says why.
"""

import time
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

from autoselect.backends.native import extension
from autoselect.core import modes, settings
from autoselect.core.calls import MAX_PLANS, Function, is_autograd_watched, signature
from autoselect.core.errors import (
    AutoselectWarning,
    Declined,
    PostponedError,
    ToolchainError,
    summary,
    warn_once,
)
from autoselect.core.torch_internals import (
    is_deterministic,
    may_be_checkpointed,
    without_function_modes,
)
from autoselect.runtime import call_counts, forks, reasons
from autoselect.runtime.plan import Plan
from autoselect.runtime.shortcuts import Shortcuts, add_shortcut
from autoselect.selection import resolution, storage
from autoselect.selection.candidates import is_out_of_memory
from autoselect.selection.subject import AnySubject, Choice

RETRY_AFTER_S = 30.0

# Everything with a `forget_plans` method, for when settings or variants change.
plan_holders: "weakref.WeakSet[Any]" = weakref.WeakSet()
#: Each says why nothing may be tuned or loaded just now, or gives None.
reasons_to_wait: list[Callable[[], str | None]] = []


def forget_all_plans() -> None:
    for holder in list(plan_holders):
        holder.forget_plans()


def forget_shortcuts() -> None:
    """So that every call passes through Python, where it can be counted."""
    for holder in list(plan_holders):
        if isinstance(holder, Dispatcher):
            holder.shortcuts.clear()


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


class Dispatcher:
    def __init__(
        self,
        name: str,
        incumbent: Any,
        subject_for: Callable[..., AnySubject],
        serve: Callable[[Any, Choice], Any],
    ) -> None:
        """`subject_for` takes a call. `serve` takes its subject and a winner, and gives what runs.

        Either raises Declined to leave the call to the incumbent.
        """
        self.name, self.incumbent = name, incumbent
        self._subject_for, self._serve = subject_for, serve
        #: By a call's exact signature.
        self.plans: dict[Hashable, Plan] = {}
        #: By the key, whose size is a bucket: the candidate that has won, or why none has.
        self._choices: dict[Hashable, Choice | str] = {}
        #: Plans that were asked for twice, as C finds them. Ops hold this very dict.
        self.shortcuts: Shortcuts = {}
        self._watched = Plan(incumbent, reasons.WATCHED, is_final=False)
        self._intercepted = Plan(incumbent, reasons.ONLY_TORCH_KNOWS, is_final=False)
        self._retry_at = 0.0
        plan_holders.add(self)

    def forget_plans(self) -> None:
        self.plans.clear()
        self.shortcuts.clear()
        self._choices = {k: c for k, c in list(self._choices.items()) if c is reasons.GIVEN_UP}

    def is_waiting(self) -> bool:
        """After tuning was put off."""
        return time.monotonic() < self._retry_at

    def find(self, operands: tuple[Any, ...]) -> Function:
        native = extension.module
        run: Function | None = native.find(self.shortcuts, operands) if native else None
        return self.plan_for(operands).run if run is None else run

    def plan_for(self, operands: tuple[Any, ...]) -> Plan:
        """For a call on tensors. A kernel's launch has a signature of its own."""
        if (call := signature(operands)) is None:
            return self._watched if is_autograd_watched() else self._intercepted
        if (plan := self.plans.get(call)) is None:
            training = call[-1]
            # A checkpoint's recomputation must run what its first pass ran.
            must_repeat = training and may_be_checkpointed()
            return self.new_plan(call, operands, training, must_repeat=must_repeat)
        if extension.module and not call_counts.is_listening():
            add_shortcut(self.shortcuts, operands, plan.run, plan.run is self.incumbent)
        return plan

    def new_plan(self, signature: Hashable, *call: Any, must_repeat: bool = False) -> Plan:
        """With `must_repeat`, a call that cannot be tuned now stays with the incumbent for good."""
        plan = self._make_plan(call, must_repeat)
        if call_counts.is_listening():  # Tuning may have called other ops.
            forget_shortcuts()
        if plan.is_final:
            if len(self.plans) >= MAX_PLANS:
                self.plans.clear()
                self.shortcuts.clear()
            self.plans[signature] = plan
        return plan

    def _make_plan(self, call: tuple[Any, ...], must_repeat: bool) -> Plan:
        if settings.current().mode == "off":
            return Plan(self.incumbent, reasons.OFF)
        if forks.is_stranded():
            return Plan(self.incumbent, reasons.STRANDED)
        if held := next(filter(None, (ask() for ask in reasons_to_wait)), None):
            return Plan(self.incumbent, held, is_final=must_repeat)
        subject = None
        try:
            with undisturbed(), forks.preparing():
                subject = self._subject_for(*call)
                choice = self._choice(subject)
                run = self._serve(subject, choice)
        except Declined as reason:
            return Plan(self.incumbent, str(reason))
        except NotNow as reason:
            why_not = str(reason)
        except AutoselectWarning:  # The user has made warnings errors.
            raise
        except Exception as error:
            if not report_fallback(self.name, error):
                return Plan(self.incumbent, f"autoselect failed: {summary(error)}")
            self._retry_at = time.monotonic() + RETRY_AFTER_S
            why_not = f"tuning was put off: {summary(error)}"
        else:
            modes.note_kernel()
            decision = choice.decision
            loss = reasons.for_loss(decision) if decision.keeps_incumbent else None
            return Plan(run, loss, decision)
        finally:
            if subject is not None:
                subject.release()
        if subject is None or not must_repeat:
            return Plan(self.incumbent, why_not, is_final=False)
        self._choices[_choice_key(subject)] = reasons.GIVEN_UP
        return Plan(self.incumbent, why_not)

    def _choice(self, subject: AnySubject) -> Choice:
        """Raises Declined unless a candidate has won."""
        if (choice := self._choices.get(key := _choice_key(subject))) is None:
            if self.is_waiting():
                raise NotNow(reasons.WAITING)
            choice = self._choices[key] = self._resolve(subject)
        if isinstance(choice, str):
            raise Declined(choice)
        return choice

    def _resolve(self, subject: AnySubject) -> Choice | str:
        choice = resolution.resolve(subject)
        if choice is None:
            return reasons.for_miss(subject.key)
        if choice.built is None:
            return reasons.for_loss(choice.decision)
        verdict = subject.gate_for_caller(choice.built, choice.decision.settings)
        if settings.current().mode == "tune":
            storage.save_verdicts()
        if verdict.passed:
            return choice
        message = f"{self.name} runs unchanged at {subject.location}: its kernel gives"
        warn_once(f"site {subject.location}", f"{message} {verdict.reason}")
        return f"the gate rejected its kernel at this call site: {verdict.reason}"


def _choice_key(subject: AnySubject) -> Hashable:
    """Devices of one model share a decision, but a kernel is built for just one of them."""
    return subject.key.id, subject.device.identity(), is_deterministic()
