"""An explanation as a file."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from autoselect.core.errors import InputError
from autoselect.selection.store import bundle
from autoselect.selection.store.privacy import relative_path, with_relative_paths
from autoselect.selection.store.records import from_json
from autoselect.tools.report import explanation, markdown, page, spreadsheet
from autoselect.tools.report.explanation import EndedBy, Explanation, duration

# The chart gives the regions after these one colour between them.
_COLOURS = 6
_COLUMNS = ("subject", "formula", "location", "modules", "calls", "winner", "incumbent")
_OF_ENDINGS = ("ended_by", "ended_at", "advice")


class _Slice(NamedTuple):
    name: str
    now_us: float
    before_us: float
    colour: str


def _slices(seen: Explanation) -> list[_Slice]:
    """Where the time goes, apart from tracing and tuning. Regions of one name share a slice."""
    slices = []
    calm = [region for region in seen.regions if not region.disturbed]
    for k, name in enumerate(dict.fromkeys(region.subject for region in calm)):
        named = [region for region in calm if region.subject == name]
        now, saved = sum(r.time_us for r in named), sum(r.saved_us for r in named)
        slices.append(_Slice(name, now, now + saved, f"c{min(k, _COLOURS)}"))
    if others := slices[_COLOURS:]:
        now, before = sum(s.now_us for s in others), sum(s.before_us for s in others)
        slices[_COLOURS:] = [_Slice(f"{len(others)} more", now, before, others[0].colour)]
    rest = max(seen.running_us - sum(s.now_us for s in slices), 0)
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


def _ending(end: EndedBy | None) -> Sequence[object]:
    return dataclasses.astuple(end) if end else [None] * len(_OF_ENDINGS)


def _as_spreadsheet(seen: Explanation) -> str:
    header = [*_COLUMNS, "estimated_time_us", "estimated_saved_us", "reason", *_OF_ENDINGS]
    header.append("disturbed")
    rows: list[Sequence[object]] = [header]
    for r in seen.regions:
        named = [r.subject, r.formula, r.location, " ".join(r.modules), r.calls]
        timed = [r.winner, r.incumbent, r.time_us, r.saved_us]
        rows.append([*named, *timed, None, *_ending(r.ended_by), r.disturbed])
    for s in seen.skipped:
        named = [s.what, None, s.location, " ".join(s.modules), s.calls]
        rows.append([*named, *[None] * 4, s.reason, *_ending(s.ended_by), None])
    return spreadsheet.of_rows(rows)


def _with_relative_locations(record: Any) -> Any:
    changes = {"location": record.location and relative_path(record.location)}
    if getattr(record, "ended_by", None):
        changes["ended_by"] = _with_relative_locations(record.ended_by)
    return dataclasses.replace(record, **changes)


def shareable(seen: Explanation) -> Explanation:
    skipped = [
        dataclasses.replace(_with_relative_locations(s), reason=with_relative_paths(s.reason))
        for s in seen.skipped
    ]
    regions = list(map(_with_relative_locations, seen.regions))
    return dataclasses.replace(seen, regions=regions, skipped=skipped)


def render(seen: Explanation, format: str) -> str:
    seen = shareable(seen)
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


def from_document(document: object, path: Path) -> Explanation:
    """From the JSON that `render` gives."""
    if not isinstance(document, dict) or "regions" not in document:
        raise InputError(f"{path}: not a bundle or an explanation; `autoselect export` writes one")
    bundle.check_format(document, path)
    try:
        return from_json(Explanation, document)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
