"""Decisions, for people and for programs."""

import importlib
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from autoselect.core import settings
from autoselect.core.errors import InputError, summary, unknown, warn_once
from autoselect.core.files import check_replaceable, write_atomically
from autoselect.selection.store import bundle
from autoselect.selection.store.decision import Decision, Miss
from autoselect.selection.store.privacy import shareable

if TYPE_CHECKING:
    from autoselect.tools.report.explanation import Explanation

FORMATS = ("table", "json", "csv", "md", "html")
_SUFFIXES = {f".{name}": name for name in FORMATS[1:]} | {
    ".txt": "table",
    ".htm": "html",
    ".markdown": "md",
}
# How each format begins, for decisions and for an explanation.
_STARTS = {
    "table": r".*\n\nsubject +dtype +shape |(Not a|A)ccelerated\n\n|The (run took|explanation) "
    r"|There are no decisions yet",
    "json": bundle.START + r'|\{\s*"format": 1,\s*"regions":',
    "csv": "subject,(kind,device|formula,location),",
    "md": r"# autoselect( report|: where the time goes)\s",
    "html": r"(?s)\s*<!doctype html>.*?<title>autoselect( report|: where the time goes)<",
}


def format_of(path: Path) -> str:
    if path.suffix.lower() not in _SUFFIXES:
        raise InputError(f"{path}: the name must end in .txt, .json, .csv, .md or .html")
    return _SUFFIXES[path.suffix.lower()]


def check_output(path: Path, format: str, inputs: Sequence[Path] | None) -> None:
    """A report replaces only one of its own format. By default it reads the configured bundles."""
    if format not in FORMATS:
        raise unknown("format", format, FORMATS)
    sources = bundle.files(settings.current().bundles) if inputs is None else inputs
    check_replaceable(path, f"a report in the format {format}", _STARTS[format], sources)


def render(decisions: Iterable[Decision], format: str, misses: Sequence[Miss] = ()) -> str:
    if format not in FORMATS:
        raise unknown("format", format, FORMATS)
    if format == "json":
        return bundle.to_text(decisions, misses)
    module = {"table": "terminal", "csv": "spreadsheet", "md": "markdown", "html": "page"}[format]
    renderer = importlib.import_module(f"autoselect.tools.report.{module}")
    # A spreadsheet's rows are candidates, and a miss has none.
    missed = [] if format == "csv" else [list(map(shareable, misses))]
    return str(renderer.render(bundle.in_order(map(shareable, decisions)), *missed))


def with_stale_marked(decisions: Sequence[Decision]) -> list[Decision]:
    """A report can still be read where torch does not load."""
    try:
        from autoselect.tools.report import staleness
    except (ImportError, RuntimeError, OSError) as error:
        warn_once("stale", f"stale decisions are not marked, as torch gave {summary(error)}")
        return list(decisions)
    return staleness.marked(decisions)


def open_misses(decisions: Iterable[Decision]) -> list[Miss]:
    """The recorded misses that none of these has made good since."""
    from autoselect.selection.store.cache import DiskCache

    decided = {decision.id for decision in decisions}
    misses = DiskCache(settings.current().cache_dir).all(Miss)
    still_open = (miss for miss in misses if miss.key_id not in decided)
    return sorted(still_open, key=lambda miss: (miss.kind, miss.subject, miss.dtype, miss.shapes))


def stored_decisions() -> list[Decision]:
    """The cache's, and over them those of the configured bundles, which are read first."""
    from autoselect.selection.store.cache import DiskCache

    current = settings.current()
    found = {decision.id: decision for decision in DiskCache(current.cache_dir).all(Decision)}
    for name, (bundled, *_) in bundle.index(current.bundles).items():
        if not bundled.disturbed or name not in found:  # Else it may have been raced again.
            found[name] = bundled
    return list(found.values())


def _write(path: Path, text: str) -> None:
    bundle.check_nothing_is_dropped(path, text)
    write_atomically(path, text.encode())


def export_report(
    path: str | os.PathLike[str], decisions: "Sequence[Decision] | Explanation | None" = None
) -> None:
    """Write a report, in the format of the file's suffix: .html, .json, .csv, .md or .txt.

    By default it holds every stored decision, and any that this process could not store, and
    frozen mode's misses. Given the result of `explain`, it holds that. It replaces no file but
    a report of the same format, and no JSON file that holds a decision which the new one lacks.

    >>> export_report("tuned.csv", warm("relu", "fp32", [64], progress=False))
    >>> from pathlib import Path
    >>> "0 at x=NaN, expected NaN" in Path("tuned.csv").read_text()
    True
    """
    from autoselect.tools.report import explained
    from autoselect.tools.report.explanation import Explanation

    format, misses = format_of(Path(path)), list[Miss]()
    check_output(Path(path), format, None if decisions is None else [])
    if isinstance(decisions, Explanation):
        _write(Path(path), explained.render(decisions, format))
        return
    if decisions is None:
        from autoselect.selection import resolution, storage

        stored = storage.with_cache(lambda _: stored_decisions()) or []
        decisions = list({d.id: d for d in (*resolution.decisions(), *stored)}.values())
        misses = storage.with_cache(lambda _: open_misses(stored)) or []
    _write(Path(path), render(with_stale_marked(list(decisions)), format, misses))
