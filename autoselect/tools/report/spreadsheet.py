"""CSV, with one row for each candidate."""

import csv
import io
from collections.abc import Iterable, Sequence

from autoselect.selection.store.decision import Decision
from autoselect.tools.report import wording

_OF_DECISION = ("subject", "kind", "device", "dtype", "shape", "tolerance", "winner", "settings")
_OF_RACE = (
    *("speedup", "incumbent", "baseline", "speedup_over_baseline", "location", "tuned_at"),
    *("disturbed", "stale", "launch_bound", "captured_winner"),
)
_OF_CANDIDATE = (
    *("status", "time_us", "device_time_us", "error", "reason", "published_gain"),
    *("origin", "formula"),
)


def _cell(value: object) -> object:
    """A spreadsheet would run text that starts like a formula."""
    if not isinstance(value, str):
        return value
    text = wording.printable(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def of_rows(rows: Iterable[Sequence[object]]) -> str:
    output = io.StringIO()
    csv.writer(output, lineterminator="\n").writerows(map(_cell, row) for row in rows)
    return output.getvalue()


def render(decisions: list[Decision]) -> str:
    rows: list[Sequence[object]] = [[*_OF_DECISION, *_OF_RACE, "candidate", *_OF_CANDIDATE]]
    for decision in decisions:
        worded = {"shape": wording.shape(decision), "settings": wording.launch_settings(decision)}
        shared = [worded.get(name, getattr(decision, name)) for name in (*_OF_DECISION, *_OF_RACE)]
        for outcome in decision.candidates:
            rows.append([*shared, outcome.name, *(vars(outcome)[name] for name in _OF_CANDIDATE)])
    return of_rows(rows)
