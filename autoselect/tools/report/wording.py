"""The words that every format of report shares."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from autoselect.core.dtypes import short_name
from autoselect.selection.store.decision import Decision, Miss

EMPTY = (
    "There are no decisions yet. Run `autoselect warm`, or `autoselect warm -- python "
    "your_program.py`, or call an op or a decorated model once."
)
HEADINGS = ("subject", "dtype", "shape", "winner", "speed-up", "rejected")


class Table(NamedTuple):
    """Each cell is a list of printable lines."""

    title: str
    headings: Sequence[str]
    rows: Sequence[list[list[str]]]


def printable(text: str) -> str:
    """Spells out control characters, which could otherwise drive a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def shape(decision: Decision) -> str:
    return "x".join(map(str, decision.shape)) or "scalar"


def _comparisons(decision: Decision) -> list[str]:
    """Where a device's own time was measured: both times, of the incumbent and its best rival."""
    before = decision.outcome(decision.incumbent)
    rivals = [c for c in decision.candidates[1:] if c.status == "slower" and c.device_time_us]
    after = decision.outcome(decision.replacement or "") or min(
        rivals, key=lambda c: c.device_time_us or 0, default=None
    )
    if before is None or after is None or not before.device_time_us:
        return []
    times = {
        "device": (after.device_time_us, before.device_time_us),
        "eager": (after.time_us, before.time_us),
    }
    return [
        f"{clock}: {ours:g} us, {decision.incumbent} {theirs:g} us"
        for clock, (ours, theirs) in times.items()
        if ours and theirs
    ]


def winner(decision: Decision) -> list[str]:
    in_graphs = [f"in a graph: {decision.captured_winner}"] if decision.captured_winner else []
    return [printable(line) for line in (decision.winner, *in_graphs)]


def speedup(decision: Decision) -> list[str]:
    figures = [printable(f"{x:.2f}x over {rival}") for rival, x in decision.speedups.items()]
    first, *others = figures or ["not timed"]
    marks = {
        "launch-bound": decision.launch_bound,
        "disturbed": decision.disturbed,
        "stale": decision.stale,
    }
    marked = " ".join([first, *(f"({mark})" for mark, applies in marks.items() if applies)])
    return [marked, *others, *_comparisons(decision)]


def headline_speedup(decision: Decision) -> float:
    """Over its strongest rival. 0 if it was not timed, or its race is not to be trusted."""
    is_sound = not (decision.disturbed or decision.stale)
    return next(iter(decision.speedups.values()), 0.0) if is_sound else 0.0


def notes(decisions: list[Decision]) -> list[str]:
    found = [launch_note(decisions), disturbance_note(decisions), stale_note(decisions)]
    return list(filter(None, found))


def stale_note(decisions: list[Decision]) -> str | None:
    if not (reasons := Counter(d.stale for d in decisions if d.stale)):
        return None
    told = "; ".join(f"{count} {reason}" for reason, count in reasons.most_common(3))
    return printable(
        f"Stale: {reasons.total()} of {len(decisions)} decisions would be tuned again here "
        f"({told}). Warm and export again."
    )


def launch_note(decisions: list[Decision]) -> str | None:
    if not (count := sum(decision.launch_bound for decision in decisions)):
        return None
    return (
        f"Launch-bound: in {count} of {len(decisions)} decisions a kernel is faster than torch's, "
        "but saves less than its launch costs. Eager calls go to torch, and captured graphs run "
        "the kernel."
    )


def disturbance_note(decisions: list[Decision]) -> str | None:
    if not (count := sum(decision.disturbed for decision in decisions)):
        return None
    return (
        f"Disturbed: {count} of {len(decisions)} races met a busy machine or failed launches, so "
        "their times mean little. Warm them again when the machine is quiet."
    )


def launch_settings(decision: Decision) -> str:
    return ", ".join(f"{name}={value}" for name, value in sorted(decision.settings.items()))


def refusals(decision: Decision) -> list[str]:
    refused = ("rejected", "failed", "unsupported")
    lines = [f"{c.name}: {c.reason}" for c in decision.candidates if c.status in refused]
    return [printable(line) for line in lines]


def circumstances(decision: Decision) -> str:
    """What the rows of one table have in common."""
    threads = decision.toolchain.get("threads")
    on_threads = f", {threads} {'thread' if threads == '1' else 'threads'}" if threads else ""
    return printable(f"{decision.device}{on_threads}, tolerance {decision.tolerance}")


def cells(decision: Decision) -> list[list[str]]:
    """The lines of each cell under HEADINGS."""
    named = [decision.subject, *([f"at {decision.location}"] if decision.location else [])]
    what = [list(map(printable, named)), [printable(short_name(decision.dtype))], [shape(decision)]]
    return [*what, winner(decision), speedup(decision), refusals(decision)]


def decision_tables(decisions: list[Decision]) -> list[Table]:
    groups: dict[str, list[list[list[str]]]] = {}
    for decision in decisions:
        groups.setdefault(circumstances(decision), []).append(cells(decision))
    tables = [Table(title, HEADINGS, rows) for title, rows in groups.items()]
    return [*tables, *_invented_table(decisions)]


def _invented_table(decisions: list[Decision]) -> list[Table]:
    """None or one. It has the winners that nobody wrote, but for those that a patch shows."""
    rows = {
        (d.subject, short_name(d.dtype), won.name, str(won.origin), won.formula): None
        for d in decisions
        if (won := d.outcome(d.replacement or "")) and won.formula and not d.patch
    }
    shown = [[[printable(cell)] for cell in row] for row in rows]
    headings = ("subject", "dtype", "winner", "origin", "formula")
    return [Table("Invented winners", headings, shown)] if rows else []


def misses_table(misses: Sequence[Miss]) -> list[Table]:
    """None or one."""
    rows = [
        [
            [miss.subject, *([f"at {miss.location}"] if miss.location else [])],
            [short_name(miss.dtype)],
            ["x".join(map(str, max(miss.shapes, key=math.prod, default=()))) or "scalar"],
            [miss.device_type],
            [miss.reason or "no decision was found"],
        ]
        for miss in misses
    ]
    title = "Misses: frozen mode had no decision for these, and ran them unchanged"
    shown = [[list(map(printable, cell)) for cell in row] for row in rows]
    return [Table(title, ("subject", "dtype", "shape", "device", "why"), shown)] if rows else []
