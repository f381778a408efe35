"""The clock that a search's budget is kept by. It stands still while anything compiles."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

_compiling_s = 0.0


def now() -> float:
    return time.monotonic() - _compiling_s


@contextmanager
def compiling() -> Iterator[None]:
    global _compiling_s
    stopped_at = now()
    try:
        yield
    finally:
        _compiling_s = time.monotonic() - stopped_at
