"""The last step of a race: the leader meets the incumbent, for each way that a call can run."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace

from autoselect.core.context import holding
from autoselect.selection.race import Race, TimedCandidate
from autoselect.selection.subject import AnySubject

_WON_BY_DISPATCH = "not clearly faster than torch itself, but faster than passing the call on to it"
_LAUNCH_BOUND = "launch-bound: it saves less than its launch costs, so it runs only in a graph"
_COLD_ONLY = "it is clearly faster only with a cold cache, so it runs only in a graph"
_EAGER_ONLY = "it wins by launching less, so a graph, which pays for no launch, keeps torch"

_forced = ContextVar["Result | None"]("forced", default=None)


@contextmanager
def leader_always_wins(eager: bool = True) -> Iterator[None]:
    """For the self-test, which must run kernels even where torch is faster."""
    with holding(_forced, Result(eager, True, None, [])):
        yield


@dataclass(frozen=True)
class Result:
    """Where the leader is to run: in eager calls, and in calls that a graph captures."""

    eager: bool
    captured: bool
    note: str | None
    #: Both sides of every duel, with their times.
    timed: list[TimedCandidate]

    @property
    def is_launch_bound(self) -> bool:
        return self.note == _LAUNCH_BOUND


def _beats_dispatched(
    subject: AnySubject, race: Race, leader: TimedCandidate, incumbent: TimedCandidate
) -> bool:
    """On a short call, a kernel that only ties is still quicker than passing the call on."""
    run = subject.dispatched_incumbent() if incumbent.calls > 1 else None
    if run is None:
        return False
    return race.beats(leader.fresh(), replace(incumbent.fresh(), run=run), margin=1.0)


def hold(
    subject: AnySubject, race: Race, leader: TimedCandidate, incumbent: TimedCandidate
) -> Result:
    challenger, defender = leader.by_wall_clock(), incumbent.by_wall_clock()
    timed = [challenger, defender]
    outright = race.beats(challenger, defender)
    eager = captured = outright or _beats_dispatched(subject, race, challenger, defender)
    if leader.stopwatch:
        on_device = [leader.fresh(), incumbent.fresh()]
        captured = race.beats(on_device[0], on_device[1])
        timed += on_device
    if forced := _forced.get():
        return replace(forced, timed=timed)
    if subject.key.kind == "kernel":  # Both sides pay for the same launch.
        return Result(captured, captured, None, timed)
    if eager and not captured:
        return Result(eager, captured, _EAGER_ONLY, timed)
    if captured and not eager:
        waits_for_host = challenger.median > on_device[0].median
        return Result(eager, captured, _LAUNCH_BOUND if waits_for_host else _COLD_ONLY, timed)
    return Result(eager, captured, _WON_BY_DISPATCH if eager and not outright else None, timed)
