"""The launches of each process, in its ledger."""

import os
import threading
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from autoselect.tools.ipc import ledger, request
from autoselect.tools.recording.description import Description, Kernel
from autoselect.tools.recording.limit import Kept


class Line(NamedTuple):
    file: str
    name: str
    #: None for a kernel's calls that have no line of their own.
    launch: Description | None
    likeness: str
    calls: int
    similar_calls: int


class _Journal:
    def __init__(self, folder: str) -> None:
        self._ledger, self._lock = ledger.Ledger(folder), threading.RLock()
        self._kept: dict[tuple[str, str], Kept[Any]] = defaultdict(Kept)
        self._others: dict[tuple[str, str], Any] = {}

    def _new_line(self, kernel: Kernel, launch: Description | None, likeness: str) -> Any:
        return self._ledger.new_entry([*kernel.place, launch, likeness])

    def count(self, kernel: Kernel, launch: Description | None) -> None:
        key, text = kernel.place, repr(launch)
        with self._lock:
            kept = self._kept[key]
            counts = kept.entries.get(text)
            if counts is None and launch:
                likeness = kernel.likeness(launch)
                counts = kept.place(
                    text, likeness, lambda: self._new_line(kernel, launch, likeness)
                )
            if counts is not None:
                counts[0 if text in kept.entries else 1] += 1
                return
            if key not in self._others:
                self._others[key] = self._new_line(kernel, None, "")
            self._others[key][0] += 1


# By process, since a forked child must not count in its parent's files, nor wait for its lock.
_journals: dict[int, _Journal] = {}


def count(kernel: Kernel, launch: Description | None) -> None:
    if folder := request.GIVEN.launches_folder:
        process = os.getpid()
        journal = _journals.get(process) or _journals.setdefault(process, _Journal(folder))
        journal.count(kernel, launch)


def read(folder: Path) -> Iterator[Line]:
    for _, (file, name, launch, likeness), (calls, similar_calls) in ledger.read(folder):
        yield Line(file, name, launch, likeness, int(calls), int(similar_calls))
