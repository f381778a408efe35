"""Searching a space too large to enumerate, with Optuna's TPE."""

from collections.abc import Callable, Mapping, Sequence
from typing import Generic, TypeVar

from autoselect import budget

Value = TypeVar("Value", int, str)

ENUMERATE_UP_TO = 16
TPE_TRIALS = 40


class _Search(Generic[Value]):
    def __init__(
        self, space: Mapping[str, Sequence[Value]], cost: Callable[[dict[str, Value]], float]
    ) -> None:
        self.space: Mapping[str, Sequence[Value]] = space
        self._cost: Callable[[dict[str, Value]], float] = cost
        self.costs: dict[tuple[Value, ...], float] = {}

    def cost(self, point: tuple[Value, ...]) -> float:
        if point not in self.costs:
            self.costs[point] = self._cost(dict(zip(self.space, point, strict=True)))
        return self.costs[point]

    def best(self) -> tuple[Value, ...]:
        return min(self.costs, key=self.costs.__getitem__)

    def sample(self, seconds: float) -> None:
        import optuna

        deadline = budget.now() + seconds
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        try:
            sampler = optuna.samplers.TPESampler(n_startup_trials=6, seed=0)
            study = optuna.create_study(sampler=sampler)
            study.enqueue_trial({axis: values[0] for axis, values in self.space.items()})
            for _ in range(TPE_TRIALS):  # Up to half of them repeat, and cost nothing.
                trial = study.ask()
                point = tuple(
                    values[values.index(trial.suggest_categorical(axis, values))]
                    for axis, values in self.space.items()
                )
                study.tell(trial, self.cost(point))
                if budget.now() > deadline:
                    break
        finally:
            optuna.logging.set_verbosity(verbosity)

    def polish(self, deadline: float) -> None:
        """Change one axis at a time: TPE finds the right region, but seldom its best point."""
        for _ in range(2):
            for position, values in enumerate(self.space.values()):
                best = list(self.best())
                for value in values:
                    if budget.now() > deadline:
                        return
                    best[position] = value
                    self.cost(tuple(best))


def explore(
    space: Mapping[str, Sequence[Value]],
    cost: Callable[[dict[str, Value]], float],
    deadline: float,
) -> None:
    """Call `cost` once for each point tried, starting from every axis's first value.

    The deadline is by `budget.now`.
    A point that fails must cost inf: told that a trial failed, TPE keeps proposing its like.
    """
    search, half = _Search(space, cost), (deadline - budget.now()) / 2
    search.sample(half)
    search.polish(budget.now() + half)
