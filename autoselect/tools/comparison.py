"""What `compare` tells."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from autoselect.tools.report.explanation import duration

EAGER, OURS = "eager", "autoselect"


class Ratio(NamedTuple):
    """The median of the ratios within each round, between their quartiles."""

    low: float
    median: float
    high: float

    @classmethod
    def of(cls, numerators: Sequence[float], denominators: Sequence[float]) -> "Ratio":
        ratios = [a / b for a, b in zip(numerators, denominators, strict=True)]
        return cls(*statistics.quantiles(ratios, method="inclusive"))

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
            f"Measured in {self.rounds} interleaved rounds. A range holds the middle half of them. "
            "A first call uses what is already cached."
        )
        return "\n".join([*lines, "", *table, "", method])
