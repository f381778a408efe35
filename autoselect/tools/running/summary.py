"""What `autoselect run` says when its program has ended."""

from collections.abc import Sequence
from dataclasses import replace

from autoselect.tools.report import explanation, terminal
from autoselect.tools.report.explanation import Explanation

_MOST_ROWS = 8
_NOTHING = (
    "nothing was selected: the program called no nn.Module that holds a region and is large enough "
    "to gain, and no kernel of --packages. Put @autoselect on plain functions yourself"
)
_NOT_WORTH_IT = (
    "So the kernels did not pay for themselves in this run. Tuning is stored, but each process "
    "traces again; `--capture blocks` traces less."
)


def counted(count: int, one: str, many: str) -> str:
    return f"{count:,} {one if count == 1 else many}"


def headline(seen: Explanation) -> str:
    if not (seen.regions or seen.skipped):
        return _NOTHING
    calls = counted(sum(region.calls for region in seen.regions), "call", "calls")
    accelerated = counted(len(seen.regions), "place", "places")
    return f"accelerated {accelerated} in {calls}, and left {len(seen.skipped):,} as written"


def details(seen: Explanation) -> str:
    """The weightiest rows of its first two tables."""
    shown = replace(seen, regions=seen.regions[:_MOST_ROWS], skipped=seen.skipped[:_MOST_ROWS])
    tables = [table for table in explanation.tables(shown) if "calls" in table.headings]
    notes = explanation.summary(seen)
    if seen.preparing_us > seen.saved_us:
        notes.insert(1, _NOT_WORTH_IT)
    if shown != seen:
        notes.append(f"A table here has at most {_MOST_ROWS} rows; `-o report.html` has them all.")
    return terminal.of_tables(tables, notes)


def unused_packages(seen: Explanation, packages: Sequence[str]) -> list[str]:
    places = [each.location or "" for each in seen.regions] + [
        s.location or "" for s in seen.skipped
    ]
    return [
        name
        for name in packages
        if name != "__main__" and not any(f"/{name.replace('.', '/')}" in place for place in places)
    ]
