"""Holding some regions to their original for the length of one model's call."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from autoselect import saved
from autoselect.core.context import holding


class RegionLabel(NamedTuple):
    """A region as the user knows it. Layers that share a line share a label."""

    formula: str
    location: str | None

    def __str__(self) -> str:
        return f"{self.formula} at {self.location}" if self.location else self.formula

    def __reduce__(self) -> tuple[Any, ...]:
        return saved.load, ("region label", *self)


@dataclass
class Pins:
    pinned: frozenset[RegionLabel]
    #: The regions that ran unpinned, in order.
    seen: dict[RegionLabel, None] = field(default_factory=dict)

    def keeps_original(self, label: RegionLabel) -> bool:
        if label not in self.pinned:
            self.seen[label] = None
        return label in self.pinned


in_force: ContextVar[Pins | None] = ContextVar("autoselect_pins", default=None)


@contextmanager
def pinning(labels: frozenset[RegionLabel]) -> Iterator[Pins]:
    """Adds to the pins of any model that this one is called from."""
    outer = in_force.get() or Pins(frozenset())
    inner = Pins(outer.pinned | labels, outer.seen)
    with holding(in_force, inner):
        yield inner
