"""Workload files: CSV with the columns op, dtype and shape, as any spreadsheet saves it."""

import codecs
import csv
import io
import re
import unicodedata
from pathlib import Path

from bs4.dammit import UnicodeDammit

from autoselect.core.dtypes import parse_dtype
from autoselect.core.errors import InputError
from autoselect.core.files import read_limited
from autoselect.tools.warming.jobs import MAX_JOBS, Job, parse_op
from autoselect.tools.warming.shapes import parse_shapes, rejoin_brackets

MAX_BYTES = 2**20
MAX_COLUMNS = 256
COLUMNS = ("op", "dtype", "shape")
_DELIMITERS = ",;\t|\uff0c"


def _text(path: Path) -> str:
    content = read_limited(path, MAX_BYTES)
    if len(content) <= len(codecs.BOM_UTF8):  # The decoder would log a complaint about no text.
        return ""
    # In this order, since a few rows are too little text to tell GBK from cp1252 by their look.
    text = UnicodeDammit(content, user_encodings=["utf-8", "gb18030", "cp1252"]).unicode_markup
    if text is None or "\0" in text or content.startswith(b"PK\x03\x04"):
        raise InputError(f"{path}: not a text file; save it as CSV")
    return text


def _clean(cell: str) -> str:
    visible = (
        "".join(c for c in cell if unicodedata.category(c) != "Cf") if not cell.isascii() else cell
    )
    return visible.strip().strip("'\"\u2018\u2019\u201c\u201d").strip()


def _name(cell: str) -> str:
    return unicodedata.normalize("NFKC", _clean(cell))


def _find_header(path: Path, lines: list[str]) -> tuple[int, str]:
    for number, line in enumerate(lines):
        for delimiter in (d for d in _DELIMITERS if d in line):
            if set(COLUMNS) <= {_name(cell).lower() for cell in line.split(delimiter)}:
                return number, delimiter
    raise InputError(f"{path}, row 1: no header row names the columns op, dtype and shape")


def _cells(row: list[str]) -> list[str]:
    """A spreadsheet may save thousands of empty columns."""
    if "".join(row[MAX_COLUMNS:]).strip():
        raise InputError(f"past the limit of {MAX_COLUMNS} columns")
    return list(map(_clean, row[:MAX_COLUMNS]))


def _jobs(cells: list[str], header: list[str]) -> list[Job]:
    named = max(k for k, name in enumerate(header, 1) if name)
    if unnamed := [cell for cell in cells[named:] if cell]:
        raise InputError(
            f"{unnamed[0][:40]!r} is under no column; write a shape as 4096x4096 or [4096, 4096]"
        )
    row = dict(zip(header, cells, strict=False))
    if empty := [column for column in COLUMNS if not row.get(column)]:
        raise InputError(f"the {empty[0]} is missing from {' '.join(cells).strip()[:60]!r}")
    following = cells[header.index("shape") + 1 :]
    if len(cells) > len(header) and following and re.fullmatch(r"\d+", following[0]):
        raise InputError("a comma has split the shape; write it as 4096x4096 or [4096, 4096]")
    op, dtype = parse_op(_name(row["op"])), parse_dtype(_name(row["dtype"]))
    return [Job(op, dtype, shape) for shape in parse_shapes(row["shape"])]


def read_workload(path: Path) -> list[Job]:
    """Every job in the file, or an InputError that names the row and the cause."""
    lines = io.StringIO(_text(path), newline=None).readlines()
    start, delimiter = _find_header(path, lines)
    rows = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=delimiter != "\t")
    jobs: list[Job] = []
    try:
        header = [_name(cell).lower() for cell in _cells(next(rows))]
        if twice := [column for column in COLUMNS if header.count(column) != 1]:
            raise InputError(f"the header must have the column {twice[0]} exactly once")
        for row in rows:
            cells = _cells(rejoin_brackets(row) if delimiter == "," else row)
            if not any(cells) or cells[0].startswith("#") or [c.lower() for c in cells] == header:
                continue
            jobs += _jobs(cells, header)
            if len(jobs) > MAX_JOBS:
                raise InputError(f"past the limit of {MAX_JOBS:,} rows, or buckets of ranges")
        if not jobs:
            raise InputError("there are no rows below the header")
    except (InputError, csv.Error) as error:
        raise InputError(f"{path}, row {start + rows.line_num}: {error}") from None
    return list(dict.fromkeys(jobs))
