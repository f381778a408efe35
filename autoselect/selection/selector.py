"""One selection: candidates, gate, race, decision."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime, timezone
from functools import partial
from typing import NamedTuple

from autoselect import budget
from autoselect.backends.protocol import LaunchSettings
from autoselect.errors import PostponedError
from autoselect.selection import final, race, search
from autoselect.selection.candidates import Field, significant
from autoselect.selection.race import Clock, Entrant, Race
from autoselect.selection.subject import Formulations, Runner, Subject
from autoselect.store.decision import Decision, Outcome

# Launch settings are searched for this many of the fastest formulations.
LEADERS = 2


class Win(NamedTuple):
    """A candidate that replaces the incumbent: in eager calls, in captured ones, or in both."""

    name: str
    settings: LaunchSettings
    eager: bool
    captured: bool
    is_launch_bound: bool


def _now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="milliseconds").replace("+00:00", "Z")


class _Selection:
    def __init__(self, subject: Subject, budget_s: float, clock: Clock) -> None:
        self.subject = subject
        self.budget_s = budget_s
        self.clock = clock
        self.field = Field(subject)
        self.race = Race(self._time)
        self.settings: dict[Entrant, LaunchSettings] = {}
        self.errors: dict[str, Exception] = {}
        self.disturbed = False
        self.incumbent = subject.key.incumbent

    def _time(self, entrant: Entrant, calls: int) -> float:
        seconds = self.field.attempt(entrant.name, lambda: self.clock(entrant, calls))
        if isinstance(seconds, Exception):
            self.errors[entrant.name] = seconds
            return math.inf
        return seconds

    def _entrant(self, name: str, run: Runner) -> Entrant:
        return Entrant(name, run, self.subject.synchronise, stopwatch=self.subject.stopwatch)

    def _enter(self, name: str, settings: LaunchSettings) -> list[Entrant]:
        run = self.field.attempt(name, lambda: self.field.built[name].runner(settings))
        if isinstance(run, Exception):
            self.errors[name] = run
            return []
        entrant = self._entrant(name, run)
        self.settings[entrant] = settings
        return [entrant]

    def _relative_cost(self, entrants: list[Entrant], yardstick: Entrant) -> float:
        """Against a fixed entrant in the same rounds, because the machine's speed drifts."""
        beside = yardstick.fresh()
        for _ in range(3 if entrants else 0):
            self.race.round([*entrants, beside])
        cost = entrants[0].median / beside.median if entrants else math.inf
        return cost if cost > 0 else math.inf

    def _candidates(self, formulations: Formulations, incumbent: Entrant) -> list[str]:
        if self.subject.untimed:
            return self.field.admit(formulations.single_changes())
        if formulations.count <= search.ENUMERATE_UP_TO or not formulations.labelled:
            return self.field.admit([*formulations.names(), *formulations.extras])
        costs: dict[str, float] = {}

        def cost(picks: Mapping[str, str]) -> float:
            name = formulations.name(picks)
            if not name:
                return 1.0  # It is the incumbent.
            if not self.field.admit([name]):
                return math.inf
            entrants = self._enter(name, self.field.defaults)
            costs[name] = self._relative_cost(entrants, incumbent)
            self._record_heat([name], entrants)
            return costs[name]

        search.explore(formulations.axes, cost, budget.now() + self.budget_s * 0.7)
        best = sorted(costs, key=costs.__getitem__)[: search.ENUMERATE_UP_TO // 2]
        return [*best, *self.field.admit(formulations.extras)]

    def _record_heat(self, names: list[str], entrants: list[Entrant]) -> None:
        timed = {entrant.name: entrant for entrant in entrants if entrant.median < math.inf}
        for name in names:
            if name in timed:
                self.field.record(name, "slower")
                self.field.record_time(timed[name])
            elif name in self.errors:
                self.field.fail(name, self.errors[name])
            else:
                self.field.record(name, "failed", "the clock gave no finite time")

    def _with_best_settings(self, leaders: list[Entrant], deadline: float) -> list[Entrant]:
        space = self.subject.launch_space
        points = [dict(zip(space, p, strict=True)) for p in itertools.product(*space.values())]
        if len(points) == 1 or not leaders:
            return leaders
        if len(points) > search.ENUMERATE_UP_TO:
            costs: list[tuple[float, dict[str, int]]] = []

            def cost(point: dict[str, int]) -> float:
                entrants = self._enter(leaders[0].name, point)
                costs.append((self._relative_cost(entrants, leaders[0]), point))
                return costs[-1][0]

            search.explore(space, cost, deadline)
            best = [p for c, p in sorted(costs, key=lambda pair: pair[0])[:3] if c < math.inf]
            points = [points[0], *(point for point in best if point != points[0])]
        entrants = [
            e for lead in leaders[:LEADERS] for p in points for e in self._enter(lead.name, p)
        ]
        return [
            *self._defaults_unless_beaten(self.race.heat(entrants, deadline)),
            *leaders[LEADERS:],
        ]

    def _defaults_unless_beaten(self, ranking: list[Entrant]) -> list[Entrant]:
        """A setting that leads by luck would be stored for good."""
        usual = next((e for e in ranking if self.settings[e] == self.field.defaults), None)
        if (
            usual is None
            or usual is ranking[0]
            or self.race.beats(ranking[0].fresh(), usual.fresh())
        ):
            return ranking
        return [usual, *(entrant for entrant in ranking if entrant is not usual)]

    def _final(self, finalists: list[Entrant], incumbent: Entrant) -> Win | None:
        """The fastest finalist that is right with its own settings, if it beats the incumbent."""
        for finalist in finalists:
            name, settings = finalist.name, self.settings[finalist]
            result = final.hold(self.subject, self.race, finalist, incumbent)
            self.disturbed |= any(entrant.is_disturbed for entrant in result.entrants)
            challenger, defender = result.entrants[:2]
            if is_used := result.eager or result.captured:
                built = self.field.built[name]
                if not all(
                    self.field.check(name, partial(f, settings))
                    for f in (built.gate, built.confirm)
                ):
                    continue
                self.field.record(name, "won" if result.eager else "slower", result.note)
            elif (
                self.field.outcomes[name].status == "slower" and challenger.median < defender.median
            ):
                self.field.record(name, "slower", f"not clearly faster than {incumbent.name}")
            for entrant in result.entrants:
                self.field.record_time(entrant)
            win = Win(name, settings, result.eager, result.captured, result.is_launch_bound)
            return win if is_used else None
        return None

    def _record_wall_times(self, entrants: list[Entrant]) -> None:
        """For the report. They rank nothing, since on a device they mostly measure the launch."""
        eager = [entrant.by_wall_clock() for entrant in entrants]
        for _ in range(race.HEAT_ROUNDS[0]):
            self.race.round(eager)
        for entrant in eager:
            self.field.record_time(entrant)

    def _run_race(self, names: list[str], incumbent: Entrant, deadline: float) -> Win | None:
        entrants = [e for name in names for e in self._enter(name, self.field.defaults)]
        ranking = self.race.heat([incumbent, *entrants], deadline)
        if incumbent not in ranking:
            raise self.errors.get(incumbent.name) or PostponedError("the clock gave no finite time")
        self.disturbed |= sum(entrant.is_disturbed for entrant in ranking) > len(ranking) / 2
        self.field.record_time(incumbent)
        self._record_heat(names, entrants)
        leaders = [entrant for entrant in ranking if entrant is not incumbent]
        finalists = self._with_best_settings(leaders, deadline)
        if self.subject.stopwatch:
            self._record_wall_times(ranking)
        return self._final(finalists, incumbent)

    def _deciding_time(self, name: str) -> float | None:
        outcome = self.field.outcomes[name]
        return outcome.device_time_us if self.subject.key.kind == "kernel" else outcome.time_us

    def decide(self) -> Decision:
        subject, field = self.subject, self.field
        shape = subject.prepare()
        formulations = subject.formulations()
        field.outcomes[self.incumbent] = Outcome(
            self.incumbent, "won", error=subject.incumbent_error()
        )
        incumbent = self._entrant(self.incumbent, subject.incumbent_runner())
        if code := subject.incumbent_code():
            field.first_with_code[code] = self.incumbent
        started = budget.now()
        names = self._candidates(formulations, incumbent)
        win = None
        if subject.untimed:
            for name in field.built:
                field.record(name, "untimed", subject.untimed)
        elif names:
            left = max(self.budget_s - (budget.now() - started), self.budget_s * 0.3)
            win = self._run_race(names, incumbent, budget.now() + left)

        speedup = None if field.outcomes[self.incumbent].time_us is None else 1.0
        built = field.built[win.name] if win else None
        winner = win.name if win and win.eager else self.incumbent
        captured_winner = win.name if win and win.captured else self.incumbent
        if winner != self.incumbent:
            field.record(self.incumbent, "slower")
            before, after = (self._deciding_time(name) for name in (self.incumbent, winner))
            speedup = significant(before / after) if before and after else None
        return Decision(
            **vars(subject.key),
            shape=shape,
            winner=winner,
            captured_winner=None if captured_winner == winner else captured_winner,
            launch_bound=win is not None and win.is_launch_bound,
            settings=dict(win.settings) if win else {},
            speedup=speedup,
            tuned_at=_now(),
            candidates=tuple(
                replace(outcome, published_gain=formulations.published_gains.get(outcome.name))
                for outcome in (*field.outcomes.values(), *formulations.excluded)
            ),
            code=built.code if built else None,
            formula=built.formula if built else None,
            location=subject.location,
            patch=built.patch if built else None,
            disturbed=self.disturbed or field.failures_left_no_race(),
            examples_are_probes=True,
        )


def select(subject: Subject, budget_s: float, clock: Clock | None = None) -> Decision:
    return _Selection(subject, budget_s, clock or race.own_clock).decide()
