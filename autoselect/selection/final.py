"""The last step of a race: the leader meets the incumbent, for each way that a call can run."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace

from autoselect.selection.race import Entrant, Race
from autoselect.selection.subject import Subject

_WON_BY_DISPATCH = "not clearly faster than torch itself, but faster than passing the call on to it"
_LAUNCH_BOUND = "launch-bound: it saves less than its launch costs, so it runs only in a graph"
_EAGER_ONLY = "it wins by launching less, so a graph, which pays for no launch, keeps torch"

_is_walkover = ContextVar("is_walkover", default=False)


@contextmanager
def leader_always_wins() -> Iterator[None]:
    """For the self-test, which must run kernels even where torch is faster."""
    token = _is_walkover.set(True)
    try:
        yield
    finally:
        _is_walkover.reset(token)


@dataclass(frozen=True)
class Result:
    """Where the leader is to run: in eager calls, and in calls that a graph captures."""

    eager: bool
    captured: bool
    note: str | None
    #: Both sides of every duel, with their times.
    entrants: list[Entrant]


def _beats_dispatched(subject: Subject, race: Race, leader: Entrant, incumbent: Entrant) -> bool:
    """On a short call, a kernel that only ties is still quicker than passing the call on."""
    run = subject.dispatched_incumbent() if incumbent.calls > 1 else None
    if run is None:
        return False
    return race.beats(leader.fresh(), replace(incumbent.fresh(), run=run), margin=1.0)


def hold(subject: Subject, race: Race, leader: Entrant, incumbent: Entrant) -> Result:
    challenger, defender = leader.by_wall_clock(), incumbent.by_wall_clock()
    entrants = [challenger, defender]
    outright = race.beats(challenger, defender)
    eager = captured = outright or _beats_dispatched(subject, race, challenger, defender)
    if leader.stopwatch:
        on_device = [leader.fresh(), incumbent.fresh()]
        captured = race.beats(on_device[0], on_device[1])
        entrants += on_device
    if _is_walkover.get():
        return Result(True, True, None, entrants)
    if subject.key.kind == "kernel":  # Both sides pay for the same launch.
        return Result(captured, captured, None, entrants)
    if eager != captured:
        return Result(eager, captured, _EAGER_ONLY if eager else _LAUNCH_BOUND, entrants)
    return Result(eager, captured, _WON_BY_DISPATCH if eager and not outright else None, entrants)
