"""A decision, and the key that it is stored under."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from autoselect.digest import digest

FORMAT = 1
#: The parts of a toolchain that say how we built, launched and judged a kernel. A release can
#: change them.
BUILD_FIELDS = ("build", "launch", "gate")

Kind = Literal["op", "region", "kernel"]
Status = Literal["won", "slower", "rejected", "failed", "duplicate", "unsupported", "untimed"]


@dataclass(frozen=True)
class Key:
    """`size` is a bucket or an exact shape; `source` digests the code that is chosen between.

    Where the code to beat is another compiler's, `compiler` names it, and so does `size`.
    """

    subject: str
    kind: Kind
    device: str
    dtype: str
    size: str
    tolerance: str
    source: str
    toolchain: Mapping[str, str]
    compiler: str | None = field(default=None, kw_only=True, repr=False)

    @property
    def incumbent(self) -> str:
        return self.compiler or ("original" if self.kind == "kernel" else "torch")

    @property
    def id(self) -> str:
        """Stored decisions are found by this, so its recipe may not change."""
        names = [self.subject, self.kind, self.device, self.dtype, self.size, self.tolerance]
        return digest(names, self.source, dict(self.toolchain))

    @property
    def id_across_builds(self) -> str:
        toolchain = {name: v for name, v in self.toolchain.items() if name not in BUILD_FIELDS}
        return replace(self, toolchain=toolchain).id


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


@dataclass(frozen=True)
class Outcome:
    """What became of one candidate.

    `time_us` is the wall time of an eager call, and `spread_us` its quartiles. `device_time_us`
    is the device's part alone, with a cold cache.
    """

    name: str
    status: Status
    time_us: float | None = None
    error: float | None = None
    reason: str | None = None
    spread_us: tuple[float, ...] | None = None
    example: Example | None = None
    published_gain: str | None = None
    device_time_us: float | None = None


@dataclass(frozen=True)
class Decision(Key):
    """The winner for one key, with every candidate's time, error and reason.

    `shape` is the shape that was timed. `code` digests the winner's generated code: a decision
    is stale once the same name gives other code. The first candidate is the incumbent.

    A `disturbed` race met a busy machine, or had no candidate that would launch. `races` counts
    this one and the disturbed ones that it replaced.

    `winner` runs in eager calls. Where another runs in a captured graph, that is `captured_winner`,
    and one of the two is the incumbent. `settings`, `code` and `formula` are then the other's.
    It is `launch_bound` if the kernel is faster than the incumbent and still loses eager calls.

    >>> [decision] = warm("sigmoid", "fp32", [64], progress=False)
    >>> [c.reason for c in decision.candidates if c.name == "exp_ratio"]
    ['NaN at x=88.75, expected 1']
    """

    shape: tuple[int, ...]
    winner: str
    settings: Mapping[str, int]
    speedup: float | None
    tuned_at: str
    candidates: tuple[Outcome, ...] = field(repr=False)
    code: str | None = field(default=None, repr=False)
    formula: str | None = field(default=None, repr=False)
    location: str | None = None
    patch: str | None = field(default=None, repr=False)
    disturbed: bool = False
    races: int = field(default=1, repr=False)
    launch_bound: bool = False
    captured_winner: str | None = field(default=None, repr=False)
    #: Without it a rejection may quote the caller's tensors, and is not shared as it is.
    examples_are_probes: bool = field(default=False, repr=False)

    @property
    def keeps_incumbent(self) -> bool:
        return self.winner == self.incumbent

    @property
    def replacement(self) -> str | None:
        """The candidate that runs in the incumbent's place: eagerly, in graphs, or both."""
        return self.captured_winner if self.keeps_incumbent else self.winner

    def outcome(self, name: str) -> Outcome | None:
        return next((outcome for outcome in self.candidates if outcome.name == name), None)
