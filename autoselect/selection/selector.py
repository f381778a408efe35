"""One selection: candidates, gate, race, decision."""

import itertools
import math
from collections.abc import Iterable
from dataclasses import replace
from datetime import datetime, timezone
from functools import partial
from typing import NamedTuple

from autoselect.backends.protocol import LaunchSettings
from autoselect.core import budget
from autoselect.core.errors import PostponedError
from autoselect.selection import final, race, search
from autoselect.selection.candidates import Candidates, significant
from autoselect.selection.race import Clock, Race, TimedCandidate
from autoselect.selection.recipe import Pick
from autoselect.selection.search import SearchSpace
from autoselect.selection.store.decision import Decision, Outcome
from autoselect.selection.subject import AnySubject, Built, Runner

# Launch settings are searched for this many of the fastest candidates.
LEADERS = 2
BASELINE_ROUNDS = 15


class Win(NamedTuple):
    """A candidate that replaces the incumbent: in eager calls, in captured ones, or in both."""

    built: Built
    settings: LaunchSettings
    final: final.Result
    #: The fastest of the subject's baselines, and the winner's speed over it.
    baseline: tuple[str, float] | None = None


def _now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="milliseconds").replace("+00:00", "Z")


class _Selection:
    def __init__(self, subject: AnySubject, budget_s: float, clock: Clock) -> None:
        self.subject = subject
        self.budget_s = budget_s
        self.clock = clock
        self.candidates = Candidates(subject)
        self.defaults = self.candidates.defaults
        self.race = Race(self._time)
        self.runs: dict[TimedCandidate, tuple[Built, LaunchSettings]] = {}
        self.errors: dict[str, Exception] = {}
        self.disturbed = False
        self.incumbent = subject.key.incumbent

    def _time(self, timed: TimedCandidate, calls: int) -> float:
        seconds = self.candidates.attempt(timed.name, lambda: self.clock(timed, calls))
        if isinstance(seconds, Exception):
            self.errors[timed.name] = seconds
            return math.inf
        return seconds

    def _timed(self, name: str, run: Runner) -> TimedCandidate:
        device = self.subject.device
        return TimedCandidate(name, run, device.synchronise, stopwatch=device.stopwatch)

    def _ready(self, built: Built, settings: LaunchSettings) -> list[TimedCandidate]:
        """Empty if it cannot be launched."""
        name = built.candidate.name
        run = self.candidates.attempt(name, lambda: self.subject.runner(built, settings))
        if isinstance(run, Exception):
            self.errors[name] = run
            return []
        timed = self._timed(name, run)
        self.runs[timed] = built, {} if built.candidate.is_implementation else settings
        return [timed]

    def _relative_cost(self, ready: list[TimedCandidate], yardstick: TimedCandidate) -> float:
        """Against a fixed rival in the same rounds, because the machine's speed drifts."""
        beside = yardstick.fresh()
        for _ in range(3 if ready else 0):
            self.race.round([*ready, beside])
        cost = ready[0].median / beside.median if ready else math.inf
        return cost if cost > 0 else math.inf

    def _admitted(self, space: SearchSpace, incumbent: TimedCandidate) -> list[Built]:
        """Those that passed the gate. Of a large space, only the best that a search finds."""
        if self.subject.untimed:
            return self.candidates.admit(space.single_changes())
        if space.is_small:
            return self.candidates.admit(
                list(dict.fromkeys([*space.combinations(), *space.listed]))
            )
        costs: dict[Built, float] = {}

        def build(points: list[list[Pick | None]]) -> None:
            self.candidates.build([space.combined(picks) for picks in points if any(picks)])

        def cost(picks: list[Pick | None]) -> float:
            if not any(picks):
                return 1.0  # It is the incumbent.
            if known := [c for b, c in costs.items() if b.candidate == space.combined(picks)]:
                return known[0]  # Overlapping picks have made two points into one.
            for built in self.candidates.admit([space.combined(picks)]):
                ready = self._ready(built, self.defaults)
                costs[built] = self._relative_cost(ready, incumbent)
                self._record_heat([built], ready)
                return costs[built]
            return math.inf

        search.explore(space.axes, cost, budget.now() + self.budget_s * 0.7, build)
        best = sorted(costs, key=costs.__getitem__)[: search.ENUMERATE_UP_TO // 2]
        listed = [c for c in space.listed if c not in (built.candidate for built in best)]
        return [*best, *self.candidates.admit(listed)]

    def _record_heat(self, admitted: list[Built], ready: list[TimedCandidate]) -> None:
        timed = {each.name: each for each in ready if each.median < math.inf}
        for name in (built.candidate.name for built in admitted):
            if name in timed:
                self.candidates.record(name, "slower")
                self.candidates.record_time(timed[name])
            elif name in self.errors:
                self.candidates.fail(name, self.errors[name])
            else:
                self.candidates.record(name, "failed", "the clock gave no finite time")

    def _settings_to_try(self, leader: TimedCandidate, deadline: float) -> list[LaunchSettings]:
        """All, or of a large space the defaults and the best that a search finds."""
        space, built = self.subject.launch_space, self.runs[leader][0]

        def named(values: Iterable[int]) -> LaunchSettings:
            return dict(zip(space, values, strict=True))

        if math.prod(map(len, space.values())) <= search.ENUMERATE_UP_TO:
            return list(map(named, itertools.product(*space.values())))
        costs: dict[tuple[int, ...], float] = {}

        def compile_all(points: list[list[int]]) -> None:
            self.candidates.compile([(built, named(values)) for values in points])

        def cost(values: list[int]) -> float:
            costs[tuple(values)] = self._relative_cost(self._ready(built, named(values)), leader)
            return costs[tuple(values)]

        search.explore(list(space.values()), cost, deadline, compile_all)
        best = (named(v) for v in sorted(costs, key=costs.__getitem__)[:3] if costs[v] < math.inf)
        return [self.defaults, *(settings for settings in best if settings != self.defaults)]

    def _with_best_settings(
        self, leaders: list[TimedCandidate], deadline: float
    ) -> list[TimedCandidate]:
        if not leaders or len(points := self._settings_to_try(leaders[0], deadline)) == 1:
            return leaders
        jobs = [(self.runs[leader][0], point) for leader in leaders[:LEADERS] for point in points]
        self.candidates.compile(jobs)
        ranking = self.race.heat([timed for job in jobs for timed in self._ready(*job)], deadline)
        return [*self._defaults_unless_beaten(ranking), *leaders[LEADERS:]]

    def _defaults_unless_beaten(self, ranking: list[TimedCandidate]) -> list[TimedCandidate]:
        """A setting that leads by luck would be stored for good."""
        usual = next((e for e in ranking if self.runs[e][1] == self.defaults), None)
        if (
            usual is None
            or usual is ranking[0]
            or self.race.beats(ranking[0].fresh(), usual.fresh())
        ):
            return ranking
        return [usual, *(timed for timed in ranking if timed is not usual)]

    def _final(self, finalists: list[TimedCandidate], incumbent: TimedCandidate) -> Win | None:
        """The fastest finalist that is right with its own settings, if it beats the incumbent."""
        for finalist in finalists:
            name, (built, settings) = finalist.name, self.runs[finalist]
            result = final.hold(self.subject, self.race, finalist, incumbent)
            self.disturbed |= any(timed.is_disturbed for timed in result.timed)
            challenger, defender = result.timed[:2]
            if is_used := result.eager or result.captured:
                checks = (self.subject.gate, self.subject.confirm)
                if not all(
                    self.candidates.check(name, partial(f, built, settings)) for f in checks
                ):
                    continue
                self.candidates.record(name, "won" if result.eager else "slower", result.note)
            elif (
                self.candidates.outcomes[name].status == "slower"
                and challenger.median < defender.median
            ):
                self.candidates.record(name, "slower", f"not clearly faster than {incumbent.name}")
            for timed in result.timed:
                self.candidates.record_time(timed)
            return Win(built, settings, result) if is_used else None
        return None

    def _record_wall_times(self, ready: list[TimedCandidate]) -> None:
        """For the report. They rank nothing, since on a device they mostly measure the launch."""
        eager = [timed.by_wall_clock() for timed in ready]
        for _ in range(race.HEAT_ROUNDS[0]):
            self.race.round(eager)
        for timed in eager:
            self.candidates.record_time(timed)

    def _run_race(
        self, admitted: list[Built], incumbent: TimedCandidate, deadline: float
    ) -> Win | None:
        ready = [timed for built in admitted for timed in self._ready(built, self.defaults)]
        ranking = self.race.heat([incumbent, *ready], deadline)
        if incumbent not in ranking:
            raise self.errors.get(incumbent.name) or PostponedError("the clock gave no finite time")
        self.disturbed |= sum(timed.is_disturbed for timed in ranking) > len(ranking) / 2
        self.candidates.record_time(incumbent)
        self._record_heat(admitted, ready)
        leaders = [timed for timed in ranking if timed is not incumbent]
        implementations = [t for t in leaders if self.runs[t][0].candidate.is_implementation]
        kernels = [timed for timed in leaders if timed not in implementations]
        groups = [implementations, self._with_best_settings(kernels, deadline)]
        if self.subject.device.stopwatch:
            self._record_wall_times(ranking)
        if all(groups) and self._beats_on_every_clock(groups[1][0], implementations[0]):
            groups.reverse()
        win = self._final(groups[0], incumbent) or self._final(groups[1], incumbent)
        return win and self._with_baseline(win, [timed.name for timed in implementations])

    def _beats_on_every_clock(self, kernel: TimedCandidate, other: TimedCandidate) -> bool:
        if not self.race.beats(kernel.by_wall_clock(), other.by_wall_clock()):
            return False
        return not kernel.stopwatch or self.race.beats(kernel.fresh(), other.fresh())

    def _with_baseline(self, win: Win, admitted: list[str]) -> Win:
        """So that no gain is claimed over torch alone, where people would not have called torch."""
        ours, baselines = win.final.timed[0].fresh(), self.subject.baselines(admitted)
        others = [self._timed(*each).by_wall_clock() for each in baselines.items()]
        others = [timed for timed in others if timed.name != ours.name and win.final.eager]
        for _ in range(BASELINE_ROUNDS if others else 0):
            self.race.round([ours, *others])
        best = min(others, key=lambda timed: timed.median, default=None)
        if best is None or math.inf in (best.median, ours.median):
            return win
        self.disturbed |= ours.is_disturbed or best.is_disturbed
        return win._replace(baseline=(best.name, significant(best.median / ours.median)))

    def _deciding_time(self, name: str) -> float | None:
        outcome = self.candidates.outcomes[name]
        return outcome.device_time_us if self.subject.key.kind == "kernel" else outcome.time_us

    def decide(self) -> Decision:
        subject, candidates = self.subject, self.candidates
        shape, space = subject.prepare(), subject.search_space()
        candidates.outcomes[self.incumbent] = Outcome(
            self.incumbent, "won", error=subject.incumbent_error()
        )
        incumbent = self._timed(self.incumbent, subject.incumbent_runner())
        if code := subject.incumbent_code():
            candidates.first_with_code[code] = self.incumbent
        started = budget.now()
        admitted = self._admitted(space, incumbent)
        win = None
        if subject.untimed:
            for built in admitted:
                candidates.record(built.candidate.name, "untimed", subject.untimed)
        elif admitted:
            left = max(self.budget_s - (budget.now() - started), self.budget_s * 0.3)
            win = self._run_race(admitted, incumbent, budget.now() + left)
        return self._decision(shape, space, win)

    def _decision(self, shape: tuple[int, ...], space: SearchSpace, win: Win | None) -> Decision:
        subject, candidates = self.subject, self.candidates
        speedup = None if candidates.outcomes[self.incumbent].time_us is None else 1.0
        winner = win.built.candidate.name if win and win.final.eager else self.incumbent
        captured_winner = win.built.candidate.name if win and win.final.captured else self.incumbent
        if winner != self.incumbent:
            candidates.record(self.incumbent, "slower")
            before, after = (self._deciding_time(name) for name in (self.incumbent, winner))
            speedup = significant(before / after) if before and after else None
        baseline, over_baseline = (win and win.baseline) or (None, None)
        return Decision(
            **vars(subject.key),
            shape=shape,
            winner=winner,
            captured_winner=None if captured_winner == winner else captured_winner,
            launch_bound=win is not None and win.final.is_launch_bound,
            settings=dict(win.settings) if win else {},
            speedup=speedup,
            tuned_at=_now(),
            candidates=tuple(
                replace(outcome, published_gain=space.published_gains.get(outcome.name))
                for outcome in (*candidates.outcomes.values(), *space.excluded)
            ),
            code=win.built.code if win else None,
            formula=win.built.formula if win else None,
            location=subject.location,
            patch=win.built.patch if win else None,
            disturbed=self.disturbed or candidates.failures_left_no_race(),
            examples_are_probes=True,
            recipe=win.built.candidate if win else None,
            baseline=baseline,
            speedup_over_baseline=over_baseline,
        )


def select(subject: AnySubject, budget_s: float, clock: Clock | None = None) -> Decision:
    return _Selection(subject, budget_s, clock or race.own_clock).decide()
