"""How launches get from each process of a program to the command that started it.

Workers are often killed, so nothing waits for a process to exit. A new launch is a line in one
file, and its counts are in another that is mapped into memory.
"""

import json
import mmap
import os
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from autoselect.tools.recording.description import Description, Kernel
from autoselect.tools.recording.limit import Kept

VARIABLE = "AUTOSELECT_JOURNAL"
_LINES_A_FILE = 4096
# The folder as it was when Triton was imported: a program may clear its environment later.
_FOLDER = os.environ.get(VARIABLE)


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
        self._folder, self._lock, self._used = folder, threading.RLock(), _LINES_A_FILE
        self._kept: dict[tuple[str, str], Kept[memoryview]] = defaultdict(Kept)
        self._others: dict[tuple[str, str], memoryview] = {}

    def _next_files(self) -> None:
        self._stem = Path(self._folder, f"{time.time_ns()}-{os.getpid()}")
        with self._stem.with_suffix(".counts").open("x+b") as file:
            file.write(bytes(16 * _LINES_A_FILE))  # A sparse file may fault on a full disk.
            file.flush()
            self._counts = memoryview(mmap.mmap(file.fileno(), 0)).cast("Q")
        self._used = 0

    def _new_line(self, kernel: Kernel, launch: Description | None, likeness: str) -> memoryview:
        """Its two counts."""
        if self._used == _LINES_A_FILE:
            self._next_files()
        start, self._used = 2 * self._used, self._used + 1
        with self._stem.with_suffix(".lines").open("a") as file:
            file.write(f"\n{json.dumps([start, *kernel.place, launch, likeness])}")
        return self._counts[start : start + 2]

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
    if _FOLDER:
        process = os.getpid()
        journal = _journals.get(process) or _journals.setdefault(process, _Journal(_FOLDER))
        journal.count(kernel, launch)


def read(folder: Path) -> Iterator[Line]:
    for path in sorted(folder.glob("*.lines")):
        counts = memoryview(path.with_suffix(".counts").read_bytes()).cast("Q")
        for text in path.read_text().splitlines():
            with suppress(ValueError):  # Its process was killed as it wrote.
                start, file, name, launch, likeness = json.loads(text)
                yield Line(file, name, launch, likeness, counts[start], counts[start + 1])
