"""How counts get from each process of a program to the command that started it.

Workers are often killed, so nothing waits for a process to exit. A new entry is a line in one file,
and its two counts are in another that is mapped into memory.
"""

import json
import mmap
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

_LINES_A_FILE = 4096


class Ledger:
    """Of one process. A forked child needs its own."""

    def __init__(self, folder: str) -> None:
        self._folder, self._used = folder, _LINES_A_FILE

    def _next_files(self) -> None:
        self._stem = Path(self._folder, f"{time.time_ns()}-{os.getpid()}")
        with self._stem.with_suffix(".counts").open("x+b") as file:
            file.write(bytes(16 * _LINES_A_FILE))  # A sparse file may fault on a full disk.
            file.flush()
            self._counts = memoryview(mmap.mmap(file.fileno(), 0)).cast("d")
        self._used = 0

    def new_entry(self, content: object) -> Any:
        """Its two counts, to add to."""
        if self._used == _LINES_A_FILE:
            self._next_files()
        start, self._used = 2 * self._used, self._used + 1
        with self._stem.with_suffix(".lines").open("a") as file:
            file.write(f"\n{json.dumps([start, content])}")
        return self._counts[start : start + 2]


class Entry(NamedTuple):
    process: str
    content: Any
    counts: tuple[float, float]


def read(folder: Path) -> Iterator[Entry]:
    for path in sorted(folder.glob("*.lines")):
        counts = memoryview(path.with_suffix(".counts").read_bytes()).cast("d")
        for text in path.read_text().splitlines():
            with suppress(ValueError):  # Its process was killed as it wrote.
                start, content = json.loads(text)
                yield Entry(
                    path.stem.partition("-")[2], content, (counts[start], counts[start + 1])
                )
