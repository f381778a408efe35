"""What the selector needs from the thing it selects for: an op, a region or a kernel."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from autoselect.backends.protocol import LaunchSettings, LaunchSpace, Stopwatch
from autoselect.store.decision import Decision, Key, Outcome, Verdict
from autoselect.store.miss import Miss

Runner = Callable[[], object]


@dataclass(frozen=True)
class Formulations:
    """One pick per axis makes a formulation. `extras` are whole formulations beside those."""

    axes: Mapping[str, Sequence[str]]
    extras: Sequence[str] = ()
    #: What was ruled out before the selection, for the report.
    excluded: Sequence[Outcome] = ()
    #: Whether names say which axis each pick belongs to.
    labelled: bool = True
    #: The pick that leaves an axis as the incumbent has it. Names leave it out.
    baseline: str | None = None
    published_gains: Mapping[str, str] = field(default_factory=dict)

    @property
    def count(self) -> int:
        return math.prod(map(len, self.axes.values()))

    def name(self, picks: Mapping[str, str]) -> str:
        changed = [axis for axis in self.axes if picks[axis] != self.baseline]
        return ", ".join(f"{a}={picks[a]}" if self.labelled else picks[a] for a in changed)

    def names(self) -> list[str]:
        combinations = itertools.product(*self.axes.values())
        names = (self.name(dict(zip(self.axes, picks, strict=True))) for picks in combinations)
        return [name for name in names if name]

    def offers(self, name: str) -> bool:
        if name in self.extras:
            return True
        picks = picks_of(name) if self.labelled else dict.fromkeys(self.axes, name)
        return all(pick in self.axes.get(axis, ()) for axis, pick in picks.items())

    def single_changes(self) -> list[str]:
        """Those that differ from the first formulation on one axis."""
        first = {axis: picks[0] for axis, picks in self.axes.items()}
        return [
            self.name(first | {a: pick}) for a, picks in self.axes.items() for pick in picks[1:]
        ]


def picks_of(name: str) -> dict[str, str]:
    """The inverse of a labelled `Formulations.name`."""
    return dict(pick.partition("=")[::2] for pick in name.split(", "))


class Formulation(Protocol):
    """A formulation that has been built. With launch settings it is a candidate."""

    #: Digests the generated code.
    code: str
    patch: str | None

    @property
    def formula(self) -> str: ...

    def machine_code(self, settings: LaunchSettings) -> str: ...

    def gate(self, settings: LaunchSettings) -> Verdict: ...

    def vouch(self, settings: LaunchSettings) -> Verdict:
        """What is left to check, for this caller, of a winner that was chosen elsewhere."""

    def confirm(self, settings: LaunchSettings) -> Verdict:
        """The last check, of the winner at the real shape and through the path that serves it."""

    def runner(self, settings: LaunchSettings) -> Runner:
        """One call through the path that serves it, on data that may be overwritten."""


class Subject(Protocol):
    key: Key
    location: str | None
    launch_space: LaunchSpace
    #: The device whose clock is shared.
    device_identity: str
    #: Why candidates cannot be timed here, if they cannot.
    untimed: str | None
    stopwatch: Stopwatch | None

    def prepare(self) -> tuple[int, ...]:
        """Make what tuning needs and give the shape that is timed. May raise PostponedError."""

    def formulations(self) -> Formulations: ...

    def build(self, names: Sequence[str]) -> Sequence[Formulation | Exception]:
        """Names may come from a file: one that is not ours gives an exception."""

    def incumbent_runner(self) -> Runner: ...

    def dispatched_incumbent(self) -> Runner | None:
        """The incumbent as it runs once it has won, if reaching it is a real part of the cost."""

    def incumbent_error(self) -> float | None: ...

    def incumbent_code(self) -> str | None:
        """Its machine code, where that is known, so that a candidate equal to it is not raced."""

    def synchronise(self) -> None: ...

    def miss(self) -> Miss: ...

    def release(self) -> None:
        """A winner outlives its tuning, and must not keep any of the caller's tensors alive."""


@dataclass(frozen=True)
class Choice:
    """A decision with its replacement built. No `formulation` means that the incumbent runs."""

    decision: Decision
    formulation: Formulation | None
