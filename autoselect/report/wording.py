"""The words that every format of report shares."""

from autoselect.dtypes import short_name
from autoselect.store.decision import Decision

EMPTY = (
    "There are no decisions yet. Run `autoselect warm`, or `autoselect warm -- python "
    "your_program.py`, or call an op or a decorated model once."
)
HEADINGS = ("subject", "dtype", "shape", "winner", "speed-up", "turned away")


def printable(text: str) -> str:
    """Spells out control characters, which could otherwise drive a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def shape(decision: Decision) -> str:
    return "x".join(map(str, decision.shape)) or "scalar"


def speedup(decision: Decision) -> str:
    figure = "not timed" if decision.speedup is None else f"{decision.speedup:.2f}x"
    return f"{figure} (disturbed)" if decision.disturbed else figure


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
    on_threads = f", {threads} thread{'s' * (threads != '1')}" if threads else ""
    return printable(f"{decision.device}{on_threads}, tolerance {decision.tolerance}")


def cells(decision: Decision) -> list[list[str]]:
    """The lines of each cell under HEADINGS."""
    named = [decision.subject, *([f"at {decision.location}"] if decision.location else [])]
    plain = [short_name(decision.dtype), shape(decision), decision.winner, speedup(decision)]
    return [list(map(printable, named)), *([printable(text)] for text in plain), refusals(decision)]


def grouped(decisions: list[Decision]) -> dict[str, list[Decision]]:
    groups: dict[str, list[Decision]] = {}
    for decision in decisions:
        groups.setdefault(circumstances(decision), []).append(decision)
    return groups
