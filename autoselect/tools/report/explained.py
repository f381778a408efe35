"""An explanation as a file."""

import dataclasses
import json
from typing import NamedTuple

from autoselect.selection.store.privacy import relative_path, with_relative_paths
from autoselect.tools.report import explanation, markdown, page, spreadsheet
from autoselect.tools.report.explanation import Explanation, duration

# The chart gives the regions after these one colour between them.
_COLOURS = 6
_COLUMNS = ("subject", "formula", "location", "modules", "calls", "winner", "incumbent")


class _Slice(NamedTuple):
    name: str
    now_us: float
    before_us: float
    colour: str


def _slices(seen: Explanation) -> list[_Slice]:
    """Where the time goes, apart from tracing and tuning. Regions of one name share a slice."""
    slices = []
    for k, name in enumerate(dict.fromkeys(region.subject for region in seen.regions)):
        named = [region for region in seen.regions if region.subject == name]
        now, saved = sum(r.time_us for r in named), sum(r.saved_us for r in named)
        slices.append(_Slice(name, now, now + saved, f"c{min(k, _COLOURS)}"))
    if others := slices[_COLOURS:]:
        now, before = sum(s.now_us for s in others), sum(s.before_us for s in others)
        slices[_COLOURS:] = [_Slice(f"{len(others)} more", now, before, others[0].colour)]
    rest = max(seen.run_us - seen.preparing_us - sum(s.now_us for s in slices), 0)
    return [*slices, _Slice("everything else", rest, rest, "rest")]


def _as_page(seen: Explanation) -> str:
    slices = _slices(seen)
    return page.template("explanation").render(
        seen=seen,
        summary=explanation.summary(seen),
        tables=explanation.tables(seen),
        slices=slices,
        longest=max(sum(s.now_us for s in slices), sum(s.before_us for s in slices), 1),
        widest=max([1, *(max(s.now_us, s.before_us) for s in slices[:-1])]),
        duration=duration,
    )


def _as_spreadsheet(seen: Explanation) -> str:
    rows: list[list[object]] = [[*_COLUMNS, "estimated_time_us", "estimated_saved_us", "reason"]]
    for r in seen.regions:
        named = [r.subject, r.formula, r.location, " ".join(r.modules), r.calls]
        rows.append([*named, r.winner, r.incumbent, r.time_us, r.saved_us, None])
    for s in seen.skipped:
        rows.append([s.what, None, s.location, " ".join(s.modules), s.calls, *[None] * 4, s.reason])
    return spreadsheet.of_rows(rows)


def _shareable(seen: Explanation) -> Explanation:
    def relative(location: str | None) -> str | None:
        return location and relative_path(location)

    regions = [dataclasses.replace(r, location=relative(r.location)) for r in seen.regions]
    skipped = [
        dataclasses.replace(s, location=relative(s.location), reason=with_relative_paths(s.reason))
        for s in seen.skipped
    ]
    return dataclasses.replace(seen, regions=regions, skipped=skipped)


def render(seen: Explanation, format: str) -> str:
    seen = _shareable(seen)
    if format == "html":
        return _as_page(seen)
    if format == "csv":
        return _as_spreadsheet(seen)
    if format == "md":
        title = "autoselect: where the time goes"
        return markdown.of_tables(title, explanation.tables(seen), explanation.summary(seen))
    if format == "json":
        fields = {**dataclasses.asdict(seen), "saved_us": seen.saved_us}
        return json.dumps({"format": 1, **fields, "note": explanation.ESTIMATES}, indent=1) + "\n"
    return f"{seen}\n"
