"""Gains published for the Atlas A3. They order a race and appear in reports, and no more."""

import functools
from dataclasses import dataclass

from autoselect.core.dtypes import parse_dtype
from autoselect.core.files import read_table


@dataclass(frozen=True)
class Replacement:
    """One published row. Each side names the variants that spell its alternatives."""

    row: int
    dtype: str
    op: str
    slower: tuple[str, ...]
    faster: tuple[str, ...]
    gain_percent: str
    is_one_program: bool


@functools.cache
def replacements() -> list[Replacement]:
    return [
        Replacement(
            row=int(row["row"]),
            dtype=parse_dtype(row["dtype"]),
            op=row["op"],
            slower=tuple(row["slower_variants"].split()),
            faster=tuple(row["faster_variants"].split()),
            gain_percent=row["gain_percent"],
            is_one_program=row["same_program"] == "yes",
        )
        for row in read_table("a3_replacements.csv")
    ]


def gains(op: str, dtype: str) -> dict[str, str]:
    """By variant, in words that cannot be taken for a measurement."""
    found: dict[str, list[str]] = {}
    for row in replacements():
        for variant in row.faster if (row.op, row.dtype) == (op, dtype) else ():
            gain = f"+{row.gain_percent}% over {' or '.join(row.slower)}"
            found.setdefault(variant, []).append(gain)
    return {
        variant: f"published for the A3: {', '.join(texts)}" for variant, texts in found.items()
    }
