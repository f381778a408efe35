"""Which of a kernel's distinct launches are kept."""

from collections.abc import Callable
from typing import Generic, TypeVar

MAX_LAUNCHES = 256

Entry = TypeVar("Entry")


class Kept(Generic[Entry]):
    """Half of the room is saved for launches like none before.

    A length that grows at each step would otherwise crowd out a later dtype or a far larger grid.
    """

    def __init__(self, limit: int = MAX_LAUNCHES) -> None:
        self._limit = limit
        self.entries: dict[str, Entry] = {}
        self._alike: dict[str, Entry] = {}

    def place(self, text: str, likeness: str, new: Callable[[], Entry]) -> Entry | None:
        """The launch's own entry, or else that of a similar one. `entries` has only the first."""
        if text not in self.entries:
            room = self._limit // 2 if likeness in self._alike else self._limit
            if len(self.entries) >= room:
                return self._alike.get(likeness)
            self.entries[text] = new()
            self._alike.setdefault(likeness, self.entries[text])
        return self.entries[text]
