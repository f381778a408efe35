"""Markdown tables."""

import re

from autoselect.report import wording
from autoselect.store.decision import Decision

# An underscore between letters is plain already. The last three would be linked automatically.
_ACTIVE = re.compile(r"[\\`*\[\]<>|&~!#$]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.|@")


def _text(text: str) -> str:
    return _ACTIVE.sub(lambda found: f"&#{ord(found[0])};", text)


def _row(cells: list[list[str]]) -> str:
    return f"| {' | '.join('<br>'.join(map(_text, lines)) for lines in cells)} |"


def render(decisions: list[Decision]) -> str:
    lines = ["# autoselect report", *([] if decisions else ["", wording.EMPTY])]
    for title, group in wording.grouped(decisions).items():
        lines += ["", f"## {_text(title)}", "", _row([[heading] for heading in wording.HEADINGS])]
        lines += ["|---" * len(wording.HEADINGS) + "|", *(_row(wording.cells(d)) for d in group)]
    for note in wording.notes(decisions):
        lines += ["", note]
    for decision in (decision for decision in decisions if decision.patch):
        lines += ["", f"## {_text(wording.printable(decision.subject))}, as it won", ""]
        lines += [f"    {wording.printable(line)}" for line in str(decision.patch).splitlines()]
    return "\n".join(lines) + "\n"
