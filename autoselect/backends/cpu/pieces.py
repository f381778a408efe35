"""How a kernel with sums is cut into pieces. driver.h adds up the pieces' sums in order."""

from collections.abc import Sequence
from typing import NamedTuple

from autoselect.backends.layout import Layout
from autoselect.formula.program import SUMS, Extent

_MOST_PIECES, _LEAST_ELEMENTS = 256, 2048
# Each piece has a whole row of column sums, which must cost little beside its own rows.
_MOST_PIECES_OF_COLUMNS, _LEAST_ROWS = 64, 32
# No loop step is longer, nor any vector of sums.
_STEP, _VECTOR = 256, 16


class Pieces(NamedTuple):
    """The fields of driver.h's plan. With no `elements`, nothing is summed."""

    elements: int
    sums_length: int
    divisor: int
    #: For each output.
    sum_counts: list[int]


def _rounded_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def pieces_of(layout: Layout, extents: Sequence[Extent]) -> Pieces:
    counts = [{"sum": 1, "mean": 1, "column sums": layout.columns}.get(e, 0) for e in extents]
    if not any(extent in SUMS for extent in extents):
        return Pieces(0, 0, 1, counts)
    if "column sums" in extents:
        rows = max(layout.rows // _MOST_PIECES_OF_COLUMNS, _LEAST_ROWS)
        return Pieces(rows * layout.columns, _rounded_up(layout.columns, _STEP), 1, counts)
    grain = layout.columns if layout.reduces or "row sums" in extents else _STEP
    elements = _rounded_up(max(layout.elements // _MOST_PIECES, _LEAST_ELEMENTS), grain)
    return Pieces(elements, _VECTOR, layout.elements if "mean" in extents else 1, counts)
