"""The field of one selection: who entered, who was turned away, and why."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

from autoselect.backends.protocol import default_settings
from autoselect.errors import (
    CompileError,
    PostponedError,
    ToolchainError,
    UnsupportedError,
    summary,
)
from autoselect.selection import watch
from autoselect.selection.race import Entrant
from autoselect.selection.subject import Formulation, Subject
from autoselect.store.decision import Outcome, Status, Verdict

Result = TypeVar("Result")


def is_out_of_memory(error: BaseException) -> bool:
    text = str(error).lower()
    return isinstance(error, MemoryError) or "out of memory" in text or "allocate memory" in text


def significant(value: float) -> float:
    return float(f"{value:.4g}")


class Field:
    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        self.key_id = subject.key.id
        self.defaults = default_settings(subject.launch_space)
        self.outcomes: dict[str, Outcome] = {}
        self.built: dict[str, Formulation] = {}
        self.first_with_code: dict[str, str] = {}

    def record(self, name: str, status: Status, reason: str | None = None) -> None:
        known = self.outcomes.get(name, Outcome(name, status))
        self.outcomes[name] = replace(known, status=status, reason=reason)

    def record_time(self, entrant: Entrant) -> None:
        times = [seconds * 1e6 for seconds in entrant.times if seconds < math.inf]
        if entrant.median == math.inf:
            return
        low, middle, high = map(significant, statistics.quantiles(times * 2, method="inclusive"))
        known = self.outcomes[entrant.name]
        if entrant.stopwatch:
            self.outcomes[entrant.name] = replace(known, device_time_us=middle)
        else:
            self.outcomes[entrant.name] = replace(known, time_us=middle, spread_us=(low, high))

    def attempt(self, name: str, action: Callable[[], Result]) -> Result | Exception:
        """A failure belongs to the candidate, unless it is the machine's."""
        if fatal := watch.fatal_reason(self.key_id, name):
            return CompileError(fatal)
        try:
            with watch.running(self.key_id, name):
                return action()
        except (ToolchainError, PostponedError):
            raise
        except Exception as error:
            if is_out_of_memory(error):
                raise PostponedError("there is not enough free memory") from None
            return error

    def fail(self, name: str, error: Exception) -> None:
        status: Status = "unsupported" if isinstance(error, UnsupportedError) else "failed"
        self.record(name, status, summary(error))

    def failures_left_no_race(self) -> bool:
        statuses = [outcome.status for outcome in self.outcomes.values()][1:]
        return "failed" in statuses and not {"won", "slower", "untimed"} & set(statuses)

    def check(self, name: str, judge: Callable[[], Verdict]) -> bool:
        verdict = self.attempt(name, judge)
        if isinstance(verdict, Exception):
            self.fail(name, verdict)
            return False
        if not verdict.passed:
            self.record(name, "rejected", verdict.reason)
        if not verdict.passed or self.outcomes[name].error is None:
            known = self.outcomes[name]
            self.outcomes[name] = replace(known, error=verdict.error, example=verdict.example)
        return verdict.passed

    def admit(self, names: Sequence[str]) -> list[str]:
        """Build, drop duplicates, and gate. Returns the names that may race."""
        admitted = []
        for name, formulation in zip(names, self.subject.build(names), strict=True):
            self.record(name, "untimed")
            if isinstance(formulation, Exception):
                self.fail(name, formulation)
            elif self._is_new(name, formulation) and self.check(
                name, partial(formulation.gate, self.defaults)
            ):
                self.built[name] = formulation
                admitted.append(name)
        return admitted

    def _is_new(self, name: str, formulation: Formulation) -> bool:
        code = self.attempt(name, lambda: formulation.machine_code(self.defaults))
        if isinstance(code, Exception):
            self.fail(name, code)
            return False
        first = self.first_with_code.setdefault(code, name)
        if first == name:
            return True
        twin = self.outcomes[first]
        if twin.status == "rejected":  # That it is unsafe matters more than that it is a twin.
            self.outcomes[name] = replace(twin, name=name)
        else:
            reason = f"the same program as {first}"
            self.outcomes[name] = Outcome(name, "duplicate", error=twin.error, reason=reason)
        return False
