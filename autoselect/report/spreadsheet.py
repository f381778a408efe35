"""CSV, with one row for each candidate."""

import csv
import io
from collections.abc import Iterable, Sequence

from autoselect.report import wording
from autoselect.store.decision import Decision

_OF_DECISION = ("subject", "kind", "device", "dtype", "shape", "tolerance", "winner", "settings")
_OF_CANDIDATE = ("candidate", "status", "time_us", "error", "reason", "published_gain")
# New columns go here, since programs may read the others by position.
_LAST = ("disturbed", "device_time_us", "launch_bound", "captured_winner")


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
    rows: list[Sequence[object]] = [
        [*_OF_DECISION, "speedup", "location", "tuned_at", *_OF_CANDIDATE, *_LAST]
    ]
    for d in decisions:
        shared = [d.subject, d.kind, d.device, d.dtype, wording.shape(d), d.tolerance, d.winner]
        common = [*shared, wording.launch_settings(d), d.speedup, d.location, d.tuned_at]
        for c in d.candidates:
            own = [c.name, c.status, c.time_us, c.error, c.reason, c.published_gain]
            last = [d.disturbed, c.device_time_us, d.launch_bound, d.captured_winner]
            rows.append([*common, *own, *last])
    return of_rows(rows)
