"""How the values of a region lie on its kernel's rows and columns.

A value's *place* is its shape with the frame's rank: `x.sum(-1)` has that of `x.sum(-1, True)`.
"""

from dataclasses import dataclass

from torch import fx

from autoselect.formula.program import Extent
from autoselect.region import graph
from autoselect.region.graph import Shape, without_ones


def _padded(shape: Shape, rank: int) -> Shape:
    return ("1",) * (rank - len(shape)) + shape


def lies_at(node: fx.Node, place: Shape) -> bool:
    """Whether broadcasting alone puts it there."""
    rank = max(len(place), len(graph.shape(node)))
    return _padded(graph.shape(node), rank) == _padded(place, rank)


@dataclass(frozen=True)
class Frame:
    """The elements that a kernel goes over, and what it stores of them."""

    shape: Shape
    extent: Extent = "elements"

    @property
    def of_rows(self) -> Shape:
        return (*self.shape[:-1], "1")

    @property
    def of_result(self) -> Shape:
        """For a total, that of its terms."""
        return self.of_rows if self.extent == "row values" else self.shape

    def holds_rows_of(self, reducing: fx.Node, place: Shape) -> bool:
        rows = graph.shape(graph.subject_of(reducing))
        is_alike = without_ones(rows) == without_ones(self.shape) and rows[-1:] == self.shape[-1:]
        expected = self.shape if graph.shape(reducing) == rows else self.of_rows
        return is_alike and rows[-1:] != ("1",) and place == expected

    def is_shared_by_rows(self, place: Shape) -> bool:
        """Then it would be computed again for each."""
        return place not in (self.shape, self.of_rows) and bool(without_ones(place))


def place_of_argument(arg: fx.Node, shape: Shape, place: Shape) -> Shape:
    """For a pointwise step of this shape and place."""
    own = _padded(graph.shape(arg), len(shape))
    is_there = iter(mine != "1" for mine, whole in zip(own, shape, strict=True) if whole != "1")
    return tuple(size if size != "1" and next(is_there) else "1" for size in place)


def _dims(shape: Shape, wanted: Shape) -> tuple[int | None, ...]:
    long = (dim for dim, size in enumerate(shape) if size != "1")
    return tuple(None if size == "1" else next(long) for size in wanted)


def through_a_view(arg: fx.Node, place: Shape, reader: fx.Node) -> tuple[fx.Node, fx.Node]:
    """A view of an operand that lies at its place, and a view of that which is as it was."""
    shape, there = graph.shape(arg), _dims(graph.shape(arg), place)
    with reader.graph.inserting_before(reader):
        placed = reader.graph.call_function(graph.with_ones, (arg, there))
        restored = reader.graph.call_function(graph.with_ones, (placed, _dims(place, shape)))
    placed.meta = {**reader.meta, "example_value": graph.with_ones(graph.value(arg), there)}
    restored.meta = {**reader.meta, "example_value": graph.value(arg)}
    return placed, restored
