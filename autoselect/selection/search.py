"""The candidates that a subject offers, and Optuna's TPE for when they are too many to list."""

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from autoselect.core import budget
from autoselect.selection.recipe import Candidate, Pick
from autoselect.selection.store.decision import Outcome

ENUMERATE_UP_TO = 16
TPE_TRIALS = 40
# TPE is asked for this many points at a time, so that they can be compiled together.
_BATCH = 4

Value = TypeVar("Value")
# For each axis, the position of one of its values.
_Point = tuple[int, ...]


@dataclass(frozen=True)
class SearchSpace:
    #: The choices for each site. None leaves a site as the incumbent has it.
    axes: Sequence[Sequence[Pick | None]] = ()
    #: Whole candidates, which are always tried.
    listed: Sequence[Candidate] = ()
    #: What was ruled out before the selection, for the report.
    excluded: Sequence[Outcome] = ()
    published_gains: Mapping[str, str] = field(default_factory=dict)
    #: The pairs of sites that cannot both be changed.
    overlaps: Collection[frozenset[str]] = ()

    def combined(self, picks: Iterable[Pick | None]) -> Candidate:
        """Of two picks whose sites overlap, the later stays."""
        kept: list[Pick] = []
        for pick in filter(None, picks):
            kept = [k for k in kept if frozenset([k.site, pick.site]) not in self.overlaps] + [pick]
        return Candidate(tuple(kept))

    @property
    def is_small(self) -> bool:
        return math.prod(map(len, self.axes)) <= ENUMERATE_UP_TO

    def combinations(self) -> list[Candidate]:
        every = filter(any, itertools.product(*self.axes))
        return list(dict.fromkeys(map(self.combined, every)))

    def single_changes(self) -> list[Candidate]:
        """Those that differ from the first combination at one site."""
        first = [picks[0] for picks in self.axes]
        return [
            self.combined([*first[:k], pick, *first[k + 1 :]])
            for k, picks in enumerate(self.axes)
            for pick in picks[1:]
        ]

    def offers(self, candidate: Candidate) -> bool:
        """Invented picks aside, since another machine may have invented others."""
        offered = {pick for picks in self.axes for pick in picks}.union(candidate.invented)
        return candidate in self.listed or offered.issuperset(candidate.picks)


@dataclass
class _Search(Generic[Value]):
    axes: Sequence[Sequence[Value]]
    cost: Callable[[list[Value]], float]
    compile_all: Callable[[list[list[Value]]], object]
    costs: dict[_Point, float] = field(default_factory=dict)

    def try_all(self, points: Sequence[_Point], deadline: float) -> bool:
        """False once the time is up."""
        new = {
            point: [axis[k] for axis, k in zip(self.axes, point, strict=True)]
            for point in points
            if point not in self.costs
        }
        self.compile_all(list(new.values()))
        for point, values in new.items():
            self.costs[point] = self.cost(values)
            if budget.now() > deadline:
                break
        return budget.now() <= deadline

    def sample(self, seconds: float) -> None:
        import optuna

        deadline = budget.now() + seconds
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        try:
            sampler = optuna.samplers.TPESampler(n_startup_trials=6, seed=0)
            study = optuna.create_study(sampler=sampler)
            positions: dict[str, Any] = {
                str(k): optuna.distributions.CategoricalDistribution(range(len(axis)))
                for k, axis in enumerate(self.axes)
            }
            study.enqueue_trial(dict.fromkeys(positions, 0))
            # Up to half of the trials repeat, and cost nothing.
            for count in (1, *[_BATCH] * (TPE_TRIALS // _BATCH)):
                trials = [study.ask(positions) for _ in range(count)]
                points = [tuple(trial.params[name] for name in positions) for trial in trials]
                if not self.try_all(points, deadline):
                    break
                for trial, point in zip(trials, points, strict=True):
                    study.tell(trial, self.costs[point])
        finally:
            optuna.logging.set_verbosity(verbosity)

    def polish(self, deadline: float) -> None:
        """Change one axis at a time: TPE finds the right region, but seldom its best point."""
        for k, axis in [*enumerate(self.axes)] * 2:
            best = min(self.costs, key=self.costs.__getitem__)
            along = [(*best[:k], position, *best[k + 1 :]) for position in range(len(axis))]
            if budget.now() > deadline or not self.try_all(along, deadline):
                return


def explore(
    axes: Sequence[Sequence[Value]],
    cost: Callable[[list[Value]], float],
    deadline: float,
    compile_all: Callable[[list[list[Value]]], object],
) -> None:
    """Calls `cost` once for each point tried, starting from every axis's first value.

    `compile_all` is given each batch of points first. The deadline is by `budget.now`.
    A point that fails must cost inf: told that a trial failed, TPE keeps proposing its like.
    """
    search, half = _Search(axes, cost, compile_all), (deadline - budget.now()) / 2
    search.sample(half)
    search.polish(budget.now() + half)
