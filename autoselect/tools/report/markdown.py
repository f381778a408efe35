"""Markdown tables."""

import re
from collections.abc import Sequence

from autoselect.selection.store.decision import Decision, Miss
from autoselect.tools.report import wording

# An underscore between letters is plain already. The last three would be linked automatically.
_ACTIVE = re.compile(r"[\\`*\[\]<>|&~!#$]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.|@")


def _text(text: str) -> str:
    return _ACTIVE.sub(lambda found: f"&#{ord(found[0])};", text)


def _row(cells: list[list[str]]) -> str:
    return f"| {' | '.join('<br>'.join(map(_text, lines)) for lines in cells)} |"


def _section(table: wording.Table) -> list[str]:
    lines = ["", f"## {_text(table.title)}", "", _row([[heading] for heading in table.headings])]
    return [*lines, "|---" * len(table.headings) + "|", *map(_row, table.rows)]


def of_tables(title: str, tables: Sequence[wording.Table], notes: Sequence[str]) -> str:
    lines = [f"# {title}", *(line for note in notes for line in ("", _text(note)))]
    return "\n".join([*lines, *(line for table in tables for line in _section(table))]) + "\n"


def render(decisions: list[Decision], misses: Sequence[Miss]) -> str:
    lines = ["# autoselect report", *([] if decisions or misses else ["", wording.EMPTY])]
    for table in (*wording.decision_tables(decisions), *wording.misses_table(misses)):
        lines += _section(table)
    for note in wording.notes(decisions):
        lines += ["", note]
    for decision in (decision for decision in decisions if decision.patch):
        lines += ["", f"## {_text(wording.printable(decision.subject))}, as it won", ""]
        lines += [f"    {wording.printable(line)}" for line in str(decision.patch).splitlines()]
    return "\n".join(lines) + "\n"
