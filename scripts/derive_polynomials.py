"""Derive the coefficients in variants/polynomials.py, region/elementary.py and cpu/maths.h.

Each fit is minimax by Lawson's iteration: least squares, reweighted by the last residual.
Run it with no arguments; it prints coefficients from the constant term up.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]
Function = Callable[[Array], Array]

erf: Function = np.vectorize(math.erf)
erfc: Function = np.vectorize(math.erfc)


class Fit(NamedTuple):
    name: str
    coefficients: list[float]
    error: float


def nodes(low: float, high: float) -> Array:
    """Chebyshev nodes, which leave out the ends, where several targets are 0/0."""
    return low + (high - low) * (1 - np.cos(np.pi * (np.arange(2000) + 0.5) / 2000)) / 2


def minimax(name: str, basis: Array, target: Array, scale: Array) -> Fit:
    """Minimise the largest |basis @ c - target| * scale."""
    basis, target = basis * scale[:, None], target * scale
    norms = np.abs(basis).max(axis=0)
    weights = np.ones_like(target)
    for _ in range(400):
        root = np.sqrt(weights)
        solution = np.linalg.lstsq(basis / norms * root[:, None], target * root)[0] / norms
        residual = np.abs(basis @ solution - target)
        weights = weights * residual / (weights @ residual)
    return Fit(name, [float(f"{c:.9g}") for c in solution], float(residual.max()))


def powers(x: Array, first: int, last: int, step: int = 1) -> Array:
    return np.stack([x**n for n in range(first, last + 1, step)], axis=1)


def tanh_ratio() -> Fit:
    """x P(x^2) / Q(x^2) with P(0) = Q(0) = 1, linearised by the previous pass's Q."""
    x = nodes(0, 9)
    ratio, even = np.tanh(x) / x, powers(x, 2, 8, 2)
    basis = np.hstack([even, -ratio[:, None] * even])
    denominator = np.cosh(np.minimum(x, 5))
    for _ in range(6):
        fit = minimax("tanh, P then Q", basis, ratio - 1, 1 / (ratio * denominator))
        denominator = 1 + even @ np.array(fit.coefficients[4:])
    return fit


def power_of_two(degree: int) -> Fit:
    """Exact at both ends, so that 2^t is 1 for a tiny t of either sign."""
    f = nodes(0, 1)
    basis = powers(f, 2, degree) - f[:, None]
    name, higher, error = minimax(f"2^f - 1, degree {degree}", basis, 2**f - 1 - f, 2**-f)
    return Fit(name, [float(f"{1 - sum(higher):.9g}"), *higher], error)


def fits() -> Iterator[Fit]:
    yield from map(power_of_two, (3, 5))
    f = nodes(-0.5, 0.5)
    yield minimax("2^f - 1, about 0", powers(f, 1, 5), 2**f - 1, 2**-f)
    f = nodes(math.sqrt(0.5) - 1, math.sqrt(2) - 1)
    yield minimax("log2(1 + f)", powers(f, 1, 8), np.log2(1 + f), 1 / np.abs(np.log2(1 + f)))
    yield minimax("log(1 + f) - f", powers(f, 2, 9), np.log1p(f) - f, 1 / np.abs(np.log1p(f)))
    e = nodes(0, 1)
    yield minimax("log(1 + e), e up to 1", powers(e, 1, 8), np.log1p(e), 1 / np.log1p(e))
    yield tanh_ratio()
    a = nodes(0, 6)
    tail = erfc(a / math.sqrt(2)) / 2
    yield minimax("log2(normal tail) + 1", powers(a, 1, 8), np.log2(tail) + 1, tail * (1 + a))
    r = nodes(-math.log(2) / 2, math.log(2) / 2)
    yield minimax("e^r - 1 - r", powers(r, 2, 6), np.expm1(r) - r, np.exp(-r))
    x = nodes(0, 0.625)
    yield minimax("tanh(x) - x", powers(x, 3, 11, 2), np.tanh(x) - x, 1 / np.tanh(x))
    x = nodes(0, 1)
    yield minimax("erf(x) - x", powers(x, 1, 13, 2), erf(x) - x, 1 / erf(x))
    x = nodes(1, 4)
    yield minimax("log(erfc(x))", powers(x, 0, 6), np.log(erfc(x)), erfc(x))
    x = nodes(0, math.pi / 2 + 0.002)
    yield minimax("sin(x) - x", powers(x, 3, 9, 2), np.sin(x) - x, 1 / np.sin(x))
    x = nodes(0, 1)
    yield minimax("atan(x) - x", powers(x, 3, 17, 2), np.arctan(x) - x, 1 / np.arctan(x))
    x = nodes(0, 0.5)
    yield minimax("asin(x) - x", powers(x, 3, 11, 2), np.arcsin(x) - x, 1 / np.arcsin(x))
    x = nodes(0, 10.1)
    factor = erfc(x) * np.exp(x * x) * (2 + x) / 2
    name = "erfc(x) e^(x^2) (2 + x) / 2 - 1, in u = x / (2 + x)"
    yield minimax(name, powers(x / (2 + x), 1, 9), factor - 1, 1 / factor)


if __name__ == "__main__":
    for name, coefficients, error in fits():
        print(f"{name} (error {error:.1e}): {coefficients}")
