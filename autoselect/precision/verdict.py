"""The gate's answer. Reports read these where torch cannot be imported."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

IN_GRADIENT = "in its gradient, "


@dataclass(frozen=True)
class Example:
    """Where a candidate went wrong. Values are text, since JSON has no NaN."""

    input: str
    result: str
    expected: str


@dataclass(frozen=True)
class Verdict:
    """`error` is the worst as a fraction of the tolerance: None if it is not finite."""

    error: float | None
    reason: str | None = None
    example: Example | None = None

    @property
    def passed(self) -> bool:
        return self.reason is None


UNWRITTEN = Verdict(None, "it leaves part of its output unwritten")


def not_exact(verdict: Verdict) -> Verdict:
    """A later cast or comparison would turn that last bit into a whole step."""
    return replace(verdict, reason=f"{verdict.reason}, where the original is exact")


def without_values(verdict: Verdict) -> Verdict:
    """For a verdict on the caller's data, none of which may be stored."""
    if verdict.example is None:
        return verdict
    what = "gradient" if str(verdict.reason).startswith(IN_GRADIENT) else "result"
    return Verdict(verdict.error, f"its {what} is not the original's on the caller's data")


def worst_of(verdicts: Sequence[Verdict]) -> Verdict:
    return max(verdicts, key=lambda v: (not v.passed, math.inf if v.error is None else v.error))
