"""Timing: shuffled, interleaved rounds, and a sign test before the incumbent is replaced."""

import math
import random
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from autoselect.backends.protocol import Stopwatch
from autoselect.core import budget
from autoselect.selection import disturbance
from autoselect.selection.subject import Runner

BATCH_S = 3e-4
MAX_CALLS = 2000
# A timing that is longer than this was not made so by a passing disturbance.
DISTURBANCE_S = 5e-3
# A heat has at least the first number of rounds, and goes on to the second while it is cheap.
HEAT_ROUNDS = (5, 41)
HEAT_S = 0.04
# A round counts for the challenger only if it is this much faster.
MARGIN = 0.97
# The duel weighs its score as odds that the challenger takes one of these shares of the rounds,
# against half. Between equals the odds reach N in at most 1 of N duels, however long they last.
WINNING_SHARES = (0.65, 0.8, 0.95)
ODDS_TO_WIN, ODDS_TO_GIVE_UP = 200, 1 / 20
# A close duel stops at the first number of rounds, or at the second while it is cheap.
DUEL_ROUNDS = (41, 201)
DUEL_S = 0.06


def _is_clear_loser(over_best: Sequence[float]) -> bool:
    """Whether it is so far behind that timing it further is a waste.

    Few rounds prove little, so after 2 it must be 50% slower than the leader, and after 20 only 5%.
    """
    rounds = len(over_best)
    return sorted(over_best)[rounds // 4] > 1 + 1 / rounds


def _odds(wins: int, losses: int) -> float:
    return statistics.fmean((2 * p) ** wins * (2 - 2 * p) ** losses for p in WINNING_SHARES)


@dataclass(eq=False)
class TimedCandidate:
    name: str
    run: Runner
    synchronise: Callable[[], None] = lambda: None
    calls: int = 0
    times: list[float] = field(default_factory=list)
    #: Its best time for one call, and the length of its latest batch, in any part of the race.
    fastest: float = math.inf
    last_batch_s: float = 0.0
    #: How many of `times` were spent waiting for a core.
    held_up: int = 0
    #: With one, its times are the device's own. Without, they are the wall clock's.
    stopwatch: Stopwatch | None = None

    @property
    def median(self) -> float:
        return statistics.median(self.times) if self.times else math.inf

    @property
    def is_disturbed(self) -> bool:
        """Whether most of its times are spoilt. The median stands up to fewer."""
        slowed = disturbance.has_slowed_down(self.times, self.fastest, self.calls)
        return slowed or self.held_up > len(self.times) / 2

    def fresh(self) -> "TimedCandidate":
        """Without the times that got it here, which are biased by having been the best."""
        return replace(self, times=[], held_up=0)

    def by_wall_clock(self) -> "TimedCandidate":
        return (
            TimedCandidate(self.name, self.run, self.synchronise)
            if self.stopwatch
            else self.fresh()
        )


# The seconds that a number of back-to-back calls takes; inf if they fail.
Clock = Callable[[TimedCandidate, int], float]


def wall_clock(candidate: TimedCandidate, calls: int) -> float:
    run = candidate.run
    # Asking takes time, so only those whose batches are long enough to have lost a core ask.
    is_watched = candidate.last_batch_s > disturbance.TIME_SLICE_S
    waits = disturbance.waits_for_a_core() if is_watched else None
    if calls > 1:
        run()  # Untimed: the candidate before has left the processor's caches to its own liking.
    candidate.synchronise()
    start = time.perf_counter()
    for _ in range(calls):
        run()
    candidate.synchronise()
    seconds = time.perf_counter() - start
    if waits and disturbance.was_held_up(seconds, waits):
        candidate.held_up += 1
    return seconds


def device_clock(candidate: TimedCandidate, calls: int) -> float:
    assert candidate.stopwatch is not None
    return sum(candidate.stopwatch(candidate.run) for _ in range(calls))


def own_clock(candidate: TimedCandidate, calls: int) -> float:
    return (device_clock if candidate.stopwatch else wall_clock)(candidate, calls)


class Race:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        # A generator of our own leaves the user's `random` state alone.
        self._shuffle = random.Random(0).shuffle

    def _time(self, candidate: TimedCandidate, calls: int) -> float:
        candidate.last_batch_s = seconds = self._clock(candidate, calls)
        if seconds > 0:
            candidate.fastest = min(candidate.fastest, seconds / calls)
        return seconds

    def _calibrate(self, candidate: TimedCandidate) -> None:
        self._clock(candidate, 1)  # The first call pays for loading.
        calls = 1
        # Events need no batch, and a second call would find the cache warm.
        while calls < MAX_CALLS and not candidate.stopwatch:
            elapsed = self._time(candidate, calls)
            # One disturbed timing would leave it shorter batches than its rivals, for good.
            if BATCH_S <= elapsed < DISTURBANCE_S:
                elapsed = min(elapsed, self._time(candidate, calls))
            if elapsed >= BATCH_S:
                break
            calls = min(MAX_CALLS, math.ceil(calls * 1.2 * BATCH_S / max(elapsed, BATCH_S / 50)))
        candidate.calls, candidate.held_up = calls, 0

    def round(self, candidates: Sequence[TimedCandidate]) -> None:
        order = list(candidates)
        self._shuffle(order)
        for candidate in order:
            if not candidate.calls:
                self._calibrate(candidate)
            seconds = self._time(candidate, candidate.calls) / candidate.calls
            candidate.times.append(seconds if seconds > 0 else math.inf)

    def heat(
        self, candidates: Sequence[TimedCandidate], deadline: float = math.inf
    ) -> list[TimedCandidate]:
        """Those with a finite time, fastest first. Clear losers stop running early.

        The machine's speed drifts, so a time is compared only with others of its own round.
        """
        running, spent = list(candidates), 0.0
        over_best: dict[TimedCandidate, list[float]] = {candidate: [] for candidate in candidates}
        for number in range(1, HEAT_ROUNDS[1] + 1):
            self.round(running)
            times = {e: e.times[-1] for e in running if e.times[-1] < math.inf}
            spent += sum(seconds * e.calls for e, seconds in times.items())
            best = min(times.values(), default=math.inf)
            for e in running:
                over_best[e].append(times[e] / best if e in times else math.inf)
            if number >= 2:
                running = [e for e in running if not _is_clear_loser(over_best[e])]
                settled = number >= HEAT_ROUNDS[0] and (spent > HEAT_S or len(running) == 1)
                if settled or not running or budget.now() > deadline:
                    break
        timed = (candidate for candidate in candidates if candidate.median < math.inf)
        return sorted(timed, key=lambda e: statistics.median(over_best[e]))

    def beats(
        self, challenger: TimedCandidate, incumbent: TimedCandidate, margin: float = MARGIN
    ) -> bool:
        wins, spent = 0, 0.0
        for number in range(1, DUEL_ROUNDS[1] + 1):
            self.round([challenger, incumbent])
            wins += challenger.times[-1] < margin * incumbent.times[-1] < math.inf
            spent += sum(e.times[-1] * e.calls for e in (challenger, incumbent))
            odds = _odds(wins, number - wins)
            if odds >= ODDS_TO_WIN:
                return True
            if odds < ODDS_TO_GIVE_UP or (number >= DUEL_ROUNDS[0] and spent > DUEL_S):
                break
        return False
