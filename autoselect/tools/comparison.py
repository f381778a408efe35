"""What `compare` tells."""

import itertools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from autoselect.tools.report.explanation import duration

EAGER, OURS = "eager", "autoselect"
# Student's t for 99% of a prediction from that many passes.
PASSES, _STUDENTS_T = 8, 3.5
_WIDE = 2
Passes = Sequence[Sequence[float]]


class Ratio(NamedTuple):
    """The median of the ratios within each round, and where another timing's would lie."""

    low: float
    median: float
    high: float

    @classmethod
    def of(cls, numerators: Passes, denominators: Passes) -> "Ratio":
        """Rounds that are close in time agree better than timings do, so passes are compared."""
        passes = [
            [a / b for a, b in zip(*pair, strict=True)]
            for pair in zip(numerators, denominators, strict=True)
        ]
        low, median, high = statistics.quantiles(itertools.chain(*passes), method="inclusive")
        spread = statistics.stdev(math.log(statistics.median(ratios)) for ratios in passes)
        factor = math.exp(_STUDENTS_T * spread * math.sqrt(1 + 1 / PASSES))
        return cls(min(low, median / factor), median, max(high, median * factor))

    @property
    def is_clear(self) -> bool:
        return not self.low <= 1 <= self.high


class Timing(NamedTuple):
    """`max_error` is the worst relative L2 distance of an output from eager's."""

    call_s: float
    first_call_s: float
    max_error: float


def _verdict(rival: str, speedup: Ratio) -> str:
    figures = f"{speedup.median:.2f}x its speed, from {speedup.low:.2f}x to {speedup.high:.2f}x"
    if not speedup.is_clear:
        return f"{OURS} cannot be told apart from {rival}: {figures}."
    return f"{OURS} is {'faster' if speedup.median > 1 else 'slower'} than {rival}: {figures}."


@dataclass(frozen=True)
class Comparison:
    """`speedups` are ours over each rival. `timings` has the rivals and "autoselect"."""

    speedups: dict[str, Ratio]
    timings: dict[str, Timing]
    rounds: int
    has_kernels: bool
    is_eager_wrapped: bool = False

    @property
    def speedup(self) -> float:
        return self.speedups[EAGER].median

    @property
    def max_error(self) -> float:
        return self.timings[OURS].max_error

    def __str__(self) -> str:
        lines = [_verdict(*pair) for pair in self.speedups.items()]
        if any(ratio.high > _WIDE * ratio.low for ratio in self.speedups.values()):
            lines.append(
                "The speed changed while it was timed. The machine may be busy, or large CPU "
                "tensors may get fresh memory in some calls and not in others."
            )
        if not self.has_kernels:
            lines.append("No kernel of ours ran. `explain()` says why.")
        if self.is_eager_wrapped:
            lines.append(
                "Eager ran through decorators or ops that could only be switched off. Each costs "
                "it microseconds, so a small gain is overstated."
            )
        rows = [("", "a call", "first call", "error")]
        rows += [
            (
                name,
                duration(call_s * 1e6),
                duration(first_s * 1e6),
                "" if name == EAGER else f"{error:.1e}",
            )
            for name, (call_s, first_s, error) in self.timings.items()
        ]
        width = max(map(len, self.timings))
        table = [f"{name:{width}}{a:>12}{b:>12}{c:>10}".rstrip() for name, a, b, c in rows]
        method = (
            f"Measured in {self.rounds} interleaved rounds. A range is where another timing in "
            "this process should lie. A first call uses what is already cached."
        )
        return "\n".join([*lines, "", *table, "", method])
