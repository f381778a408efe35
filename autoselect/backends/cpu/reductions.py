"""Each reduction as the lines of C that a pass needs, over the helpers in reductions.h."""

from collections.abc import Callable, Sequence
from typing import NamedTuple


class Accumulation(NamedTuple):
    """Lines for before the row, for each step, and for the end of each stretch. Then its value."""

    start: list[str]
    step: list[str]
    close: list[str]
    value: str


def _in_pairs(terms: Sequence[str], joined: str) -> str:
    """Then one register holds the total, and each step waits for it only once."""
    half = len(terms) // 2
    if not half:
        return terms[0]
    return joined.format(_in_pairs(terms[:half], joined), _in_pairs(terms[half:], joined))


def _sum(name: str, terms: Sequence[str]) -> Accumulation:
    return Accumulation(
        [f"vf {name}_open = {{0}}, {name}_closed = {{0}};"],
        [f"{name}_open += {_in_pairs(terms, '({} + {})')};"],
        [f"{name}_closed += {name}_open;", f"{name}_open = (vf){{0}};"],
        f"sum_of_lanes({name}_closed)",
    )


def _mean(name: str, terms: Sequence[str]) -> Accumulation:
    total = _sum(name, terms)
    return total._replace(value=f"{total.value} / (float)count")


def _max(name: str, terms: Sequence[str]) -> Accumulation:
    parts = [f"{name}_{copy}" for copy in range(len(terms))]
    return Accumulation(
        [f"vf {part} = splat(-INF);" for part in parts],
        [f"{part} = greater({term}, {part});" for part, term in zip(parts, terms, strict=True)],
        [f"{parts[0]} = greater({parts[0]}, {part});" for part in parts[1:]],
        f"max_of_lanes({parts[0]})",
    )


def _sum_exp(name: str, terms: Sequence[str]) -> Accumulation:
    return Accumulation(
        [f"online {name}_so_far = start_online();"],
        [f"{name}_so_far = add_online({name}_so_far, {', '.join(terms)});"],
        [],
        f"finish_online({name}_so_far)",
    )


# Each is called with the result's name, and the terms of one step.
ACCUMULATIONS: dict[str, Callable[[str, Sequence[str]], Accumulation]] = {
    "sum": _sum,
    "mean": _mean,
    "max": _max,
    "sum_exp": _sum_exp,
}
