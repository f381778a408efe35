"""Holding some regions to their original for the length of one model's call."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NamedTuple


class RegionLabel(NamedTuple):
    """A region as the user knows it. Layers that share a line share a label."""

    formula: str
    location: str | None

    def __str__(self) -> str:
        return f"{self.formula} at {self.location}" if self.location else self.formula


@dataclass
class Overseer:
    pinned: frozenset[RegionLabel]
    #: The regions that ran unpinned, in order.
    seen: dict[RegionLabel, None] = field(default_factory=dict)

    def keeps_original(self, label: RegionLabel) -> bool:
        if label not in self.pinned:
            self.seen[label] = None
        return label in self.pinned


overseer: ContextVar[Overseer | None] = ContextVar("autoselect_overseer", default=None)


@contextmanager
def pinning(labels: frozenset[RegionLabel]) -> Iterator[Overseer]:
    """Adds to the pins of any model that this one is called from."""
    outer = overseer.get() or Overseer(frozenset())
    inner = Overseer(outer.pinned | labels, outer.seen)
    token = overseer.set(inner)
    try:
        yield inner
    finally:
        overseer.reset(token)
