"""The one pool in which every backend compiles. Threads suffice, since compilers are processes."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from autoselect.core import budget

Job = TypeVar("Job")
Result = TypeVar("Result")


def size() -> int:
    return len(os.sched_getaffinity(0))


def compile_all(
    compile_one: Callable[[Job], Result],
    jobs: Sequence[Job],
    start_thread: Callable[[], None] | None = None,
) -> list[Result]:
    """All at once, and outside the search's budget."""
    workers = min(len(jobs), size())
    with budget.compiling():
        if workers < 2:
            return list(map(compile_one, jobs))
        with ThreadPoolExecutor(workers, "autoselect-compile", start_thread) as threads:
            return list(threads.map(compile_one, jobs))
