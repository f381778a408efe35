"""Examines kernels on every core, in processes that a compiler may crash or hang."""

import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from queue import SimpleQueue
from typing import NamedTuple

import torch

from autoselect.core.errors import summary
from autoselect.tools.advice.callers import Unread
from autoselect.tools.advice.examination import NO_COMPILER, examine
from autoselect.tools.advice.files import Files, shown
from autoselect.tools.advice.findings import Advice, Request
from autoselect.tools.advice.launches import LaunchCall

TIMEOUT_S = 240
# With no compiler, fewer are done before a process would have started.
_WORTH_A_PROCESS = 12
_MAX_WORKERS = 16


class Task(NamedTuple):
    """A kernel, or a helper that no kernel reaches or that has other callers too."""

    file: str
    line: int
    name: str
    is_kernel: bool
    unread: Unread
    calls_elsewhere: tuple[LaunchCall, ...] = ()


def _attempt(task: Task, request: Request, why_not: str | None) -> Advice:
    try:
        functions = Files().functions(Path(task.file))
        function = next(f for f in functions if f.definition.lineno == task.line)
        request = replace(request, calls_elsewhere=task.calls_elsewhere)
        return examine(function, request, task.is_kernel, task.unread, why_not)
    except Exception as error:
        place = f"{shown(task.file)}, line {task.line}"
        return Advice(errors=[f"{place}: {task.name} could not be examined: {summary(error)}"])


def _serve(connection: Connection, request: Request, set_up: Callable[[], None]) -> None:
    # A kernel's `static_print`, and the compiler's own complaints, must not reach the report.
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    os.setpgrp()  # So that the compiler is stopped with it.
    torch.set_num_threads(1)
    set_up()
    why_not = None if request.has_compiler else NO_COMPILER
    while True:
        connection.send(_attempt(connection.recv(), request, why_not))


class _Worker:
    def __init__(self, request: Request, set_up: Callable[[], None]) -> None:
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        arguments = (theirs, request, set_up)
        self._process = context.Process(target=_serve, args=arguments, daemon=True)
        self._process.start()
        theirs.close()

    def stop(self) -> None:
        if self._process.pid and self._process.is_alive():
            with suppress(ProcessLookupError):  # It has not made its group yet.
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        self._process.join()

    def run(self, task: Task) -> Advice | str:
        """Or what went wrong, after which this worker is of no more use."""
        try:
            self._connection.send(task)
            if self._connection.poll(TIMEOUT_S):
                return self._connection.recv()  # type: ignore[no-any-return]
        except (EOFError, OSError):
            return "the compiler crashed"
        return f"it took longer than the limit of {TIMEOUT_S} s"


def examine_all(
    tasks: Sequence[Task], request: Request, set_up: Callable[[], None]
) -> Iterator[Advice]:
    """As they finish. `set_up` runs first in each new process."""
    if not request.has_compiler and len(tasks) < _WORTH_A_PROCESS:
        yield from (_attempt(task, request, NO_COMPILER) for task in tasks)
        return
    idle: SimpleQueue[_Worker | None] = SimpleQueue()
    started: list[_Worker] = []

    def run(task: Task) -> tuple[Task, Advice | str]:
        if (worker := idle.get()) is None:
            started.append(worker := _Worker(request, set_up))
        outcome = worker.run(task)
        if isinstance(outcome, str):
            worker.stop()
        idle.put(None if isinstance(outcome, str) else worker)
        return task, outcome

    count = min(len(os.sched_getaffinity(0)), _MAX_WORKERS)
    for _ in range(count):
        idle.put(None)
    pool = ThreadPoolExecutor(count)
    try:
        for future in as_completed([pool.submit(run, task) for task in tasks]):
            task, outcome = future.result()
            yield _attempt(task, request, outcome) if isinstance(outcome, str) else outcome
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        for worker in started:
            worker.stop()
