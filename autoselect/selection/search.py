"""Searching a space too large to enumerate, with Optuna's TPE."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

Value = TypeVar("Value", int, str)

ENUMERATE_UP_TO = 16
MAX_TRIALS = 64


def explore(
    space: Mapping[str, Sequence[Value]],
    cost: Callable[[dict[str, Value]], float],
    deadline: float,
) -> None:
    """Call `cost` once for each point tried, starting from every axis's first value.

    A point that fails must cost inf: told that a trial failed, TPE keeps proposing its like.
    """
    started = time.monotonic()
    import optuna

    deadline += time.monotonic() - started
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        study = optuna.create_study(sampler=optuna.samplers.TPESampler(n_startup_trials=6, seed=0))
        study.enqueue_trial({axis: values[0] for axis, values in space.items()})
        costs: dict[tuple[Value, ...], float] = {}
        points = min(math.prod(map(len, space.values())), MAX_TRIALS)
        for _ in range(3 * MAX_TRIALS):  # Up to half of the suggestions repeat.
            trial = study.ask()
            point = {
                axis: values[values.index(trial.suggest_categorical(axis, values))]
                for axis, values in space.items()
            }
            identity = tuple(point.values())
            if identity not in costs:
                costs[identity] = cost(point)
            study.tell(trial, costs[identity])
            if len(costs) >= points or time.monotonic() > deadline:
                break
    finally:
        optuna.logging.set_verbosity(verbosity)
