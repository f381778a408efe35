"""The one pool in which every backend compiles. Threads suffice, since compilers are processes."""

import os
from collections.abc import Callable, Iterable, Sequence
from concurrent import futures
from contextlib import ExitStack, suppress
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
    with budget.compiling(), ExitStack() as stack:
        results: Iterable[Result] = map(compile_one, jobs)
        if workers > 1:
            with suppress(RuntimeError):  # No pool starts once the main thread has ended.
                threads = futures.ThreadPoolExecutor(workers, "autoselect-compile", start_thread)
                results = stack.enter_context(threads).map(compile_one, jobs)
        return list(results)
