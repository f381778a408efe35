"""Counts calls inside `explain` and `autoselect run`. Elsewhere, a call only looks at `active`."""

import math
import os
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any, NamedTuple

from autoselect.core.context import holding
from autoselect.runtime.plan import Plan

GRAPH_BREAK, NO_REGION = "graph break", "no region"


class Ending(NamedTuple):
    """The step that ended a region, and what its user could do."""

    step: str
    location: str | None
    advice: str


class Place(NamedTuple):
    """What was called, and where. `module` is a path in the model, if it lies in one."""

    name: str
    formula: str | None = None
    location: str | None = None
    module: str | None = None
    ending: Ending | None = None


@dataclass(eq=False)
class CallCounts:
    calls: Counter[tuple[Place, Plan]] = field(default_factory=Counter)
    skips: Counter[tuple[Place, str]] = field(default_factory=Counter)
    #: The calls' sizes, summed, in multiples of the size that the decision was timed at.
    work: defaultdict[tuple[Place, Plan], float] = field(default_factory=lambda: defaultdict(float))
    #: Spent on tracing, compiling and tuning.
    preparing_s: float = 0.0

    def add_call(self, place: Place, plan: Plan, work: float) -> None:
        self.calls[place, plan] += 1
        self.work[place, plan] += work

    def add_skip(self, place: Place, reason: str) -> None:
        self.skips[place, reason] += 1

    def add_preparing(self, seconds: float) -> None:
        self.preparing_s += seconds


active: list[CallCounts] = []
lock = threading.RLock()
os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
_is_muted = ContextVar("is_muted", default=False)


@contextmanager
def listening(counts: CallCounts) -> Iterator[None]:
    with lock:
        active.append(counts)
    try:
        yield
    finally:
        with lock:
            active.remove(counts)


def is_listening() -> bool:
    return bool(active) and not _is_muted.get()


def skip(place: Place, reason: str) -> None:
    with lock:
        for counts in active if is_listening() else ():
            counts.add_skip(place, reason)


def record(place: Place, plan: Plan, operands: Sequence[Any] = ()) -> None:
    if plan.reason is not None:
        skip(place, plan.reason)
        return
    shapes = [x.shape[::-1] for x in operands if hasattr(x, "shape")]
    elements = math.prod(map(max, zip_longest(*shapes, fillvalue=1))) if shapes else 0
    timed = math.prod(plan.decision.shape) if plan.decision else 0
    with lock:
        for counts in active if is_listening() else ():
            counts.add_call(place, plan, elements / timed if elements and timed else 1.0)


@contextmanager
def muted() -> Iterator[None]:
    with holding(_is_muted, True):
        yield


@contextmanager
def preparing() -> Iterator[None]:
    """Its time is counted apart, and the trial calls inside it are not counted at all."""
    listeners, start = list(active) if is_listening() else [], time.perf_counter()
    try:
        with muted():
            yield
    finally:
        with lock:
            for counts in listeners:
                counts.add_preparing(time.perf_counter() - start)
