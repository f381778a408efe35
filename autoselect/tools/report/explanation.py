"""The result of `explain`, and its words."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import PurePath

from autoselect.runtime.call_counts import GRAPH_BREAK, CallCounts, Place
from autoselect.runtime.plan import Plan
from autoselect.selection.recipe import Signed
from autoselect.selection.store.decision import Decision
from autoselect.tools.report import terminal
from autoselect.tools.report.wording import Table, printable

NOTHING = (
    "Nothing here went through autoselect: no op was called, and no decorated code that holds one "
    "ran. Inside your own torch.compile, both step aside."
)
ESTIMATES = (
    "Times and savings are estimates: each is a race's time, scaled to the size of the calls. "
    "They leave out what Dynamo or a compiler gains or costs by itself."
)


@dataclass(frozen=True)
class EndedBy:
    """The step after a region's last, and what its user could do about it."""

    step: str
    location: str | None
    advice: str


@dataclass(frozen=True)
class Accelerated:
    """An op, region or kernel, at one line of code. `time_us` and `saved_us` are estimates."""

    subject: str
    modules: tuple[str, ...]
    calls: int
    winner: str
    saved_us: Signed
    time_us: float
    #: What the saving is over: torch, a kernel's original, or a compiler.
    incumbent: str
    formula: str | None
    location: str | None
    ended_by: EndedBy | None = None
    #: Whether a race of its met a busy machine. The total saving then leaves it out.
    disturbed: bool = False


@dataclass(frozen=True)
class Skipped:
    what: str
    location: str | None
    reason: str
    modules: tuple[str, ...]
    calls: int
    ended_by: EndedBy | None = None


def _ended_by(place: Place) -> EndedBy | None:
    return place.ending and EndedBy(*place.ending)


def _times_us(decision: Decision) -> tuple[float, float]:
    """Of one call that was timed: the incumbent's, and the winner's."""
    outcomes = map(decision.outcome, (decision.incumbent, decision.winner))
    clock = "device_time_us" if decision.kind == "kernel" else "time_us"
    before, after = (getattr(outcome, clock, None) or 0.0 for outcome in outcomes)
    return before, after


def _modules(places: Iterable[Place]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(place.module for place in places if place.module))


def _accelerated(counts: CallCounts) -> list[Accelerated]:
    lines: dict[Place, list[tuple[Place, Plan]]] = defaultdict(list)
    for place, plan in counts.calls:
        lines[place._replace(module=None)].append((place, plan))
    found = []
    for line, kinds in lines.items():
        decided = [(kind[1].decision, counts.work[kind]) for kind in kinds if kind[1].decision]
        decided.sort(key=lambda pair: -pair[1] * _times_us(pair[0])[0])
        before, after = (sum(_times_us(d)[k] * work for d, work in decided) for k in (0, 1))
        found.append(
            Accelerated(
                subject=line.name,
                modules=_modules(place for place, _ in kinds),
                calls=sum(counts.calls[kind] for kind in kinds),
                winner="; ".join(dict.fromkeys(decision.winner for decision, _ in decided)),
                saved_us=Signed(before - after),
                time_us=after,
                incumbent=decided[0][0].incumbent,
                formula=line.formula,
                location=line.location,
                ended_by=_ended_by(line),
                disturbed=any(decision.disturbed for decision, _ in decided),
            )
        )
    return sorted(found, key=lambda region: (region.disturbed, -region.saved_us))


def _skipped(counts: CallCounts) -> list[Skipped]:
    lines: dict[tuple[str, str | None, str], list[Place]] = defaultdict(list)
    for place, reason in counts.skips:
        lines[place.name, place.location, reason].append(place)
    found = []
    for (what, location, reason), places in lines.items():
        by_module = [counts.skips[place, reason] for place in places]
        # A graph break is told both by its graph and by the function that holds it.
        calls = max(by_module) if what == GRAPH_BREAK else sum(by_module)
        found.append(Skipped(what, location, reason, _modules(places), calls, _ended_by(places[0])))
    return sorted(found, key=lambda skipped: -skipped.calls)


def duration(microseconds: float) -> str:
    for unit, size in (("s", 1e6), ("ms", 1e3)):
        if abs(microseconds) >= size:
            return f"{float(f'{microseconds / size:.3g}'):g} {unit}"
    return f"{float(f'{microseconds:.3g}'):g} us"


def _where(modules: Iterable[str], location: str | None) -> list[str]:
    """Numbered layers share a line, and an installed library's folder is left out."""
    layers: dict[str, list[str]] = defaultdict(list)
    for path in modules:
        layers[re.sub(r"(?<![^.])\d+(?![^.])", "*", path)].append(path)
    lines = [f"{name} ({len(each)})" if each[1:] else each[0] for name, each in layers.items()]
    if location:
        lines.append(PurePath(location).name if "-packages" in location else location)
    return lines


@dataclass
class Explanation:
    """`run_us` is measured, and so is the part of it, `preparing_us`, that traced and tuned."""

    regions: list[Accelerated] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    run_us: float = 0.0
    preparing_us: float = 0.0
    #: Under `autoselect run`. Every time but `run_us` is their sum.
    processes: int = 1

    @property
    def saved_us(self) -> float:
        """An estimate."""
        return sum(region.saved_us for region in self.regions if not region.disturbed)

    @property
    def running_us(self) -> float:
        return self.run_us * self.processes - self.preparing_us

    def __str__(self) -> str:
        return terminal.of_tables(tables(self), summary(self))


def fill(seen: Explanation, counts: CallCounts, seconds: float) -> None:
    seen.regions, seen.skipped = _accelerated(counts), _skipped(counts)
    seen.run_us = seconds * 1e6
    seen.preparing_us = min(counts.preparing_s, seconds * seen.processes) * 1e6


def summary(seen: Explanation) -> list[str]:
    if not seen.run_us:
        return ["The explanation is ready once its `with` block has ended."]
    took = f"The run took {duration(seen.run_us)}"
    if seen.preparing_us:
        part = ", of which" if seen.processes == 1 else f". Over its {seen.processes} processes,"
        took += f"{part} {duration(seen.preparing_us)} went into tracing, compiling and tuning"
    if not seen.regions:
        return [f"{took}.", "No kernel of ours ran." if seen.skipped else NOTHING]
    share = seen.saved_us / max(seen.running_us + seen.saved_us, 1)
    saved = f"Estimated saving: {duration(seen.saved_us)}, or {share:.1%} of the unaccelerated time"
    count = sum(region.disturbed for region in seen.regions)
    left_out = f"That leaves out {count} marked disturbed, whose races met a busy machine."
    return [f"{took}. {saved}.", *([left_out] if count else []), ESTIMATES]


def tables(seen: Explanation) -> list[Table]:
    def cells(*columns: Iterable[str | None]) -> list[list[str]]:
        return [[printable(line) for line in column if line] for column in columns]

    accelerated = [
        cells(
            [r.subject, r.formula if r.formula != r.subject else None],
            _where(r.modules, r.location),
            [str(r.calls)],
            r.winner.split("; "),
            [duration(r.time_us)],
            [f"{duration(r.saved_us)} over {r.incumbent}{' (disturbed)' * r.disturbed}"],
        )
        for r in seen.regions
    ]
    skipped = [
        cells([s.what], _where(s.modules, s.location), [str(s.calls)], [s.reason])
        for s in seen.skipped
    ]
    headings = ("region", "where", "calls", "winner", "time (estimate)", "saved (estimate)")
    named: list[tuple[str, Accelerated | Skipped]]
    named = [*((r.subject, r) for r in seen.regions), *((s.what, s) for s in seen.skipped)]
    ended = [
        cells(
            [name, *_where((), each.location)], [end.step, *_where((), end.location)], [end.advice]
        )
        for name, each in named
        if (end := each.ended_by)
    ]
    every = [
        Table("Accelerated", headings, accelerated),
        Table("Not accelerated", ("what", "where", "calls", "why"), skipped),
        Table("What ended each region", ("region", "ended by", "why"), ended),
    ]
    return [table for table in every if table.rows]
