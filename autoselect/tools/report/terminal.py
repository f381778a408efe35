"""The plain table."""

from collections.abc import Sequence

from rich.cells import cell_len

from autoselect.selection.store.decision import Decision, Miss
from autoselect.tools.report import wording

# A longer cell runs on rather than widening its whole column.
_MAX_COLUMN = 48


def table(headings: Sequence[str], rows: Sequence[Sequence[Sequence[str]]]) -> str:
    """Each cell is a list of lines. Nothing wraps, so the output can be searched."""
    lines = [list(headings)]
    for row in rows:
        for depth in range(max(map(len, row))):
            lines.append([cell[depth] if depth < len(cell) else "" for cell in row])
    widths = [min(max(map(cell_len, column)), _MAX_COLUMN) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    padded = (
        "  ".join(
            text + " " * (width - cell_len(text)) for text, width in zip(line, widths, strict=True)
        )
        for line in lines
    )
    return "".join(f"{line.rstrip()}\n" for line in padded)


def of_tables(tables: Sequence[wording.Table], notes: Sequence[str] = ()) -> str:
    sections = [f"{each.title}\n\n{table(each.headings, each.rows)}" for each in tables]
    return "\n".join([*sections, *(["\n".join(notes)] if notes else [])])


def render(decisions: list[Decision], misses: Sequence[Miss]) -> str:
    sections = [of_tables([each]) for each in wording.decision_tables(decisions)]
    sections += [
        f"{wording.printable(d.subject)}, as it won:\n"
        + "".join(f"{wording.printable(line)}\n" for line in d.patch.splitlines())
        for d in decisions
        if d.patch
    ]
    sections += [f"{note}\n" for note in wording.notes(decisions)]
    sections += filter(None, [of_tables(wording.misses_table(misses))])
    return "\n".join(sections) or f"{wording.EMPTY}\n"
