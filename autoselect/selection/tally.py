"""Counts calls while an `explain` block is open. Outside one, a call only looks at `active`."""

import math
import os
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NamedTuple

from autoselect.store.decision import Decision

GRAPH_BREAK = "graph break"


class Place(NamedTuple):
    """What was called, and where. `module` is a path in the model, if it lies in one."""

    name: str
    formula: str | None = None
    location: str | None = None
    module: str | None = None


@dataclass(frozen=True, eq=False)
class Account:
    """How one kind of call is served. A kernel runs unless there is a `reason` why not."""

    reason: str | None = None
    decision: Decision | None = None


@dataclass(eq=False)
class Tally:
    calls: Counter[tuple[Place, Account]] = field(default_factory=Counter)
    skips: Counter[tuple[Place, str]] = field(default_factory=Counter)
    #: The calls' sizes, summed, in multiples of the size that the decision was timed at.
    work: defaultdict[tuple[Place, Account], float] = field(
        default_factory=lambda: defaultdict(float)
    )
    #: Spent on tracing, compiling and tuning.
    preparing_s: float = 0.0


active: list[Tally] = []
lock = threading.Lock()
os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
_is_muted = ContextVar("is_muted", default=False)


@contextmanager
def listening(tally: Tally) -> Iterator[None]:
    with lock:
        active.append(tally)
    try:
        yield
    finally:
        with lock:
            active.remove(tally)


def is_listening() -> bool:
    return bool(active) and not _is_muted.get()


def record(place: Place, account: Account, elements: int | None = None) -> None:
    timed = math.prod(account.decision.shape) if account.decision else 0
    with lock:
        for tally in active if is_listening() else ():
            if account.reason is None:
                tally.calls[place, account] += 1
                tally.work[place, account] += elements / timed if elements and timed else 1.0
            else:
                tally.skips[place, account.reason] += 1


@contextmanager
def muted() -> Iterator[None]:
    token = _is_muted.set(True)
    try:
        yield
    finally:
        _is_muted.reset(token)


@contextmanager
def preparing() -> Iterator[None]:
    """Its time is counted apart, and the trial calls inside it are not counted at all."""
    listeners, start = list(active) if is_listening() else [], time.perf_counter()
    try:
        with muted():
            yield
    finally:
        for tally in listeners:
            tally.preparing_s += time.perf_counter() - start
