"""The candidates of one selection: compiling and gating them, and what became of each."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

from autoselect.backends import pool
from autoselect.backends.protocol import LaunchSettings, default_settings
from autoselect.core.errors import (
    CompileError,
    PostponedError,
    ToolchainError,
    UnsupportedError,
    summary,
)
from autoselect.precision.verdict import Verdict
from autoselect.selection import watch
from autoselect.selection.race import TimedCandidate
from autoselect.selection.recipe import Candidate
from autoselect.selection.store.decision import Outcome, Status
from autoselect.selection.subject import AnySubject, Built

Result = TypeVar("Result")


def is_out_of_memory(error: BaseException) -> bool:
    text = str(error).lower()
    return isinstance(error, MemoryError) or "out of memory" in text or "allocate memory" in text


def significant(value: float) -> float:
    return float(f"{value:.4g}")


class Candidates:
    def __init__(self, subject: AnySubject) -> None:
        self.subject = subject
        self.key_id = subject.key.id
        self.defaults = default_settings(subject.launch_space)
        self.outcomes: dict[str, Outcome] = {}
        self.built: dict[Candidate, Built | Exception] = {}
        self.first_with_code: dict[str, str] = {}

    def record(self, name: str, status: Status, reason: str | None = None) -> None:
        known = self.outcomes.get(name, Outcome(name, status))
        self.outcomes[name] = replace(known, status=status, reason=reason)

    def enter(self, candidate: Candidate, formula: str | None) -> None:
        name, shown = candidate.name, formula if candidate.invented else None
        known = self.outcomes.get(name, Outcome(name, "untimed"))
        self.outcomes[name] = replace(known, origin=candidate.origin, formula=shown)
        self.record(name, "untimed")

    def record_time(self, timed: TimedCandidate) -> None:
        times = [seconds * 1e6 for seconds in timed.times if seconds < math.inf]
        if timed.median == math.inf:
            return
        low, middle, high = map(significant, statistics.quantiles(times * 2, method="inclusive"))
        known = self.outcomes[timed.name]
        if timed.stopwatch:
            self.outcomes[timed.name] = replace(known, device_time_us=middle)
        else:
            self.outcomes[timed.name] = replace(known, time_us=middle, spread_us=(low, high))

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

    def compile(self, jobs: Sequence[tuple[Built, LaunchSettings]]) -> None:
        """All at once. One that fails does so again when it is needed, and is recorded then."""

        def compile_one(job: tuple[Built, LaunchSettings]) -> None:
            self.attempt(job[0].candidate.name, partial(self.subject.machine_code, *job))

        if not watch.must_run_alone():
            pool.compile_all(compile_one, jobs, self.subject.device.start_thread)

    def build(self, candidates: Sequence[Candidate]) -> None:
        new = [candidate for candidate in candidates if candidate not in self.built]
        made = self.subject.build(new)
        self.built.update(zip(new, made, strict=True))
        self.compile([(built, self.defaults) for built in made if isinstance(built, Built)])

    def admit(self, candidates: Sequence[Candidate]) -> list[Built]:
        """Compiles all, then drops duplicates and gates the rest. Gives those that may race."""
        self.build(candidates)
        admitted = []
        for candidate in candidates:
            name, built = candidate.name, self.built[candidate]
            self.enter(candidate, None if isinstance(built, Exception) else built.formula)
            if isinstance(built, Exception):
                self.fail(name, built)
            elif self._is_new(name, built) and self.check(
                name, partial(self.subject.gate, built, self.defaults)
            ):
                admitted.append(built)
        return admitted

    def _is_new(self, name: str, built: Built) -> bool:
        code = self.attempt(name, partial(self.subject.machine_code, built, self.defaults))
        if isinstance(code, Exception):
            self.fail(name, code)
            return False
        first = self.first_with_code.setdefault(code, name)
        if first == name:
            return True
        twin, own = self.outcomes[first], self.outcomes[name]
        if twin.status == "rejected":  # That it is unsafe matters more than that it is a twin.
            self.outcomes[name] = replace(twin, name=name, origin=own.origin, formula=own.formula)
        else:
            reason = f"the same program as {first}"
            self.outcomes[name] = replace(own, status="duplicate", error=twin.error, reason=reason)
        return False
