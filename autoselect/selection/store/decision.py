"""What is stored of a selection: its decision, or that there was none."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from autoselect.core.keys import Key, Kind
from autoselect.precision.verdict import Example
from autoselect.selection.recipe import Candidate, Origin
from autoselect.selection.store.names import candidate_named

FORMAT = 1

Status = Literal["won", "slower", "rejected", "failed", "duplicate", "unsupported", "untimed"]


@dataclass(frozen=True)
class Outcome:
    """What became of one candidate.

    `time_us` is the wall time of an eager call, and `spread_us` its quartiles. `device_time_us`
    is the device's part alone, with a cold cache. Only an invented candidate has a `formula`.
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
    origin: Origin | None = None
    formula: str | None = None


@dataclass(frozen=True)
class Decision(Key):
    """The winner for one key, with every candidate's time, error and reason.

    `shape` is the shape that was timed. `recipe` rebuilds the winner, and `code` digests what it
    generates: a decision is stale once that changes. The first candidate is the incumbent.

    A `disturbed` race met a busy machine, or had no candidate that would launch. `races` counts
    this one and the disturbed ones that it replaced.

    `winner` runs in eager calls. Where another runs in a captured graph, that is `captured_winner`,
    and one of the two is the incumbent. `recipe`, `settings` and the rest are then the other's.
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
    recipe: Candidate | None = field(default=None, repr=False)
    #: The fastest implementation that did not win, and the winner's speed over it.
    baseline: str | None = field(default=None, repr=False)
    speedup_over_baseline: float | None = field(default=None, repr=False)
    #: Why it no longer applies. Only a report says so, of the machine that it is made on.
    stale: str | None = field(default=None, repr=False)

    @property
    def speedups(self) -> dict[str, float]:
        """The winner's over each rival, the strongest first."""
        found = [(self.baseline, self.speedup_over_baseline), (self.incumbent, self.speedup)]
        timed = [(rival, speedup) for rival, speedup in found if rival and speedup is not None]
        return dict(sorted(timed, key=lambda pair: pair[1]))

    @property
    def keeps_incumbent(self) -> bool:
        return self.winner == self.incumbent

    @property
    def replacement(self) -> str | None:
        """The candidate that runs in the incumbent's place: eagerly, in graphs, or both."""
        return self.captured_winner if self.keeps_incumbent else self.winner

    @property
    def replacement_recipe(self) -> Candidate | None:
        """What builds that candidate."""
        if self.replacement is None:
            return None
        return self.recipe or candidate_named(self.replacement)

    def outcome(self, name: str) -> Outcome | None:
        return next((outcome for outcome in self.candidates if outcome.name == name), None)


@dataclass(frozen=True)
class Miss:
    """A key that `frozen` mode did not find. For an op, it is enough to make the call again."""

    key_id: str
    subject: str
    kind: Kind
    dtype: str
    device_type: str
    tolerance: str
    shape_key: str
    threads: int
    shapes: tuple[tuple[int, ...], ...]
    strides: tuple[tuple[int, ...], ...]
    #: Each of an op's arguments: a number as text, or nothing for an operand.
    constants: tuple[str, ...] = ()
    location: str | None = None
    #: How the nearest stored decision differs, if there is one.
    reason: str | None = None
