"""The polynomial, or the ratio of two, that comes nearest to given values at its worst point."""

from typing import NamedTuple

import numpy as np

from autoselect.precision.comparison import Array

_ITERATIONS = 40
# A ratio's weights rest on its last denominator, which takes a few passes to settle.
_SETTLING = 4


class Points(NamedTuple):
    t: Array
    values: Array
    #: How far off the fit may be at each.
    allowed: Array
    #: Its value at t = 0, if that is fixed.
    pinned: float | None


class Ratio(NamedTuple):
    """Coefficients from the constant term up. The denominator's first is 1."""

    numerator: list[float]
    denominator: list[float]


def fit(points: Points, above: int, below: int) -> Ratio | None:
    """Of these degrees, or None if it cannot come near enough.

    This is Lawson's iteration: least squares, weighted again by the last errors. A ratio P / Q is
    made linear as (P - values * Q) / Q', where Q' is the last pass's denominator.
    """
    t, values, allowed, pinned = points
    reach, first, constant = np.abs(t).max(), int(pinned is not None), pinned or 0.0
    powers = np.vander(t / reach, max(above, below) + 1, increasing=True)
    top, bottom = powers[:, first : above + 1], powers[:, 1 : below + 1]
    basis, count = np.hstack([top, -values[:, None] * bottom]), top.shape[1]
    weights, denominator = np.full(len(t), 1 / len(t)), np.ones(len(t))
    for iteration in range(_ITERATIONS):
        scale = np.sqrt(weights) / (allowed * np.abs(denominator))
        system, wanted = basis * scale[:, None], (values - constant) * scale
        norms = np.abs(system).max(axis=0)
        if not (np.isfinite(system).all() and np.isfinite(wanted).all() and norms.all()):
            return None
        solution = np.linalg.lstsq(system / norms, wanted, rcond=None)[0] / norms
        denominator = 1 + bottom @ solution[count:]
        errors = np.abs((constant + top @ solution[:count]) / denominator - values) / allowed
        if errors.max() <= 1 and denominator.min() > 0:
            parts = [constant] * first + list(solution[:count]), [1.0, *solution[count:]]
            return Ratio(*([c / reach**n for n, c in enumerate(part)] for part in parts))
        if iteration >= (_SETTLING if below else 0):
            if weights @ errors**2 > 1:  # No fit's worst error is below this mean.
                return None
            weights = weights * errors / (weights @ errors)
    return None
