"""Fits a function of one value, alone or inside a function that the device has."""

import heapq
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from autoselect.formula import tree
from autoselect.formula.tree import Node
from autoselect.invention import minimax
from autoselect.invention.cost import Cost
from autoselect.invention.identities import LN2, exp, exp2, folded, tanh_approx
from autoselect.invention.minimax import Points, Ratio
from autoselect.precision.comparison import Array
from autoselect.precision.values import ValueOracle

MAX_DEGREE = 10
# Above and below the line, each list from the cheapest up.
_POLYNOMIALS = [(degree, 0) for degree in range(1, MAX_DEGREE + 1)]
_RATIOS = [(above, below) for above in range(1, MAX_DEGREE + 1) for below in (above - 1, above)][1:]
# The rest of the tolerance is left for rounding.
_SHARE = 0.48
_MOST_POINTS = 400
# With no domain, a function must have settled by here.
_FURTHEST = 40.0

Domain = tuple[float, float]


class Link(NamedTuple):
    """y = outer(x, g), where g is what is fitted."""

    outer: Callable[[Node, Node], Node]
    #: Gives g from x and y, and how fast y changes with g.
    inner: Callable[[Array, Array], tuple[Array, Array]]
    #: Whether the outer function brings a g that grows for ever to rest.
    saturates: bool = True


_ALONE = Link(lambda x, g: g, lambda x, y: (y, np.ones_like(y)), saturates=False)


def _links(cost: Cost) -> Iterator[Link]:
    """An exponential takes the base that is cheaper there, since the fit can absorb the factor."""
    costs = cost.instructions.costs
    power, ln_base = (exp2, LN2) if costs.get("exp2", 1) < costs.get("exp", 1) else (exp, 1.0)

    def log_odds_against(share: Array, scale: Array | float) -> tuple[Array, Array]:
        return np.log((1 - share) / share) / ln_base, share * (1 - share) * scale * ln_base

    yield _ALONE
    yield Link(lambda x, g: power(g), lambda x, y: (np.log(y) / ln_base, y * ln_base), False)
    yield Link(lambda x, g: 1 / (1 + power(g)), lambda x, y: log_odds_against(y, 1.0))
    yield Link(lambda x, g: x / (1 + power(g)), lambda x, y: log_odds_against(y / x, np.abs(x)))
    if cost.instructions.has("tanh_approx"):
        yield Link(lambda x, g: tanh_approx(g), lambda x, y: (np.arctanh(y), 1 - y * y))


class _Shape(NamedTuple):
    points: Points
    #: From x, it gives the formula of t, and how a function of t becomes g.
    around: Callable[[Node], tuple[Node, Callable[[Node], Node]]]


_Attempt = tuple[float, Link, _Shape, tuple[int, int]]


def _clamp(x: Node, limit: float) -> Node:
    return tree.apply("minimum_nan", tree.apply("maximum_nan", x, -limit), limit)


def _is_odd(x: Array, g: Array, allowed: Array) -> bool:
    _, right, left = np.intersect1d(x, -x, return_indices=True)
    is_mirrored = np.abs(g[right] + g[left]) <= 0.01 * (allowed[right] + allowed[left])
    return len(right) > 16 and bool(is_mirrored.all())


def _in_squares(x: Array, g: Array, allowed: Array, pinned: float | None = None) -> Points:
    """Of an odd g, as x times a function of x^2."""
    x, g, allowed = (values[x != 0] for values in (x, g, allowed))
    return Points(x * x, g / x, allowed / np.abs(x), pinned)


def _levelling_off(x: Array, y: Array, allowed: Array) -> Iterator[_Shape]:
    """Of an odd function such as tanh. It is clamped, so that it ends at its limit exactly."""
    limit = float(y[-1])
    moving = np.flatnonzero((np.abs(y - limit) > allowed / 2) & (x > 0))
    if not limit > 0 or np.abs(y).max() > limit or not len(moving) > 0 or x[moving[-1]] > x[-1] / 2:
        return
    end, near_zero = moving[-1] + 1, np.abs(x - 1e-6).argmin()
    reach, y, allowed = float(x[end]), y.copy(), allowed.copy()
    y[end], allowed[end] = limit + allowed[end] / 2, allowed[end] / 4
    inside = (x > 0) & (x <= reach)
    slope = float(np.float32(y[near_zero] / x[near_zero]))

    def around(argument: Node) -> tuple[Node, Callable[[Node], Node]]:
        clamped = _clamp(argument, reach)
        return clamped * clamped, lambda h: _clamp(clamped * h, limit)

    yield _Shape(_in_squares(x[inside], y[inside], allowed[inside], slope), around)


def _anchored(x: Array, g: Array, allowed: Array, is_exact: Array) -> _Shape:
    """About the point that needs most care, where it then has no error at all."""
    anchor = np.lexsort((allowed, np.abs(x) * is_exact, 1 - is_exact, g != 0))[0]
    origin = float(x[anchor])
    points = Points(x - origin, g, allowed, float(g[anchor]))
    return _Shape(points, lambda argument: (argument - origin if origin else argument, lambda h: h))


def _shapes(link: Link, oracle: ValueOracle, domain: Domain | None) -> Iterator[_Shape]:
    low, high = domain or (-_FURTHEST, _FURTHEST)
    x, first = np.unique(oracle.inputs[0], return_index=True)
    inside = first[(x >= low) & (x <= high)]
    x, y, theirs = oracle.inputs[0][inside], oracle.expected[inside], oracle.incumbent[inside]
    g, slope = link.inner(x, y)
    allowed = _SHARE * oracle.allowed[inside] / slope
    # Where y hardly changes with g, any large g will do. The screen sees whether the fit gives one.
    counts = np.isfinite(g) & (allowed > 0) & (allowed < (np.inf if link is _ALONE else 0.5))
    if np.isnan(g[x != 0]).any() or counts.sum() <= 2 * MAX_DEGREE:
        return
    x, g, allowed, is_exact = x[counts], g[counts], allowed[counts], (y == theirs)[counts]
    is_odd = _is_odd(x, g, allowed)
    if is_odd and link.saturates:
        points, most = _in_squares(x, g, allowed), float(np.abs(x).max()) ** 2
        yield _Shape(points, lambda t: (t * t, lambda h: t * h))
        yield _Shape(points, lambda t: (tree.apply("minimum_nan", t * t, most), lambda h: t * h))
    elif domain:
        yield _anchored(x, g, allowed, is_exact.astype(np.float64))
    elif is_odd and link is _ALONE:
        yield from _levelling_off(x, g, allowed)


def _thinned(points: Points) -> Points:
    """Spread evenly, with the last kept, since an end is where a fit errs most."""
    chosen = np.unique(np.linspace(0, len(points.t) - 1, _MOST_POINTS).round().astype(int))
    return Points(points.t[chosen], points.values[chosen], points.allowed[chosen], points.pinned)


def _horner(coefficients: Sequence[float], t: Node) -> Node:
    result = tree.node("const", "float32", value=float(np.float32(coefficients[-1])))
    for coefficient in map(float, map(np.float32, coefficients[-2::-1])):
        result = result * t + coefficient if coefficient else result * t
    return result


def _formula(link: Link, shape: _Shape, ratio: Ratio, x: Node) -> Node:
    t, finish = shape.around(x)
    fitted = _horner(ratio.numerator, t)
    if len(ratio.denominator) > 1:
        fitted = fitted / _horner(ratio.denominator, t)
    return folded(link.outer(x, finish(fitted)))


def fit(
    x: Node,
    oracle: ValueOracle,
    domain: Domain | None,
    cost: Cost,
    ceiling: float,
    is_precise: Callable[[Node], bool],
) -> Node | None:
    """The cheapest precise fit to the oracle's values, if one costs less than `ceiling`."""

    def priced(link: Link, shape: _Shape, degrees: Sequence[tuple[int, int]]) -> Iterator[_Attempt]:
        for above, below in degrees:
            sample = Ratio([2.0] * (above + 1), [2.0] * (below + 1))
            yield cost(_formula(link, shape, sample, x)), link, shape, (above, below)

    attempts = [
        priced(link, shape, degrees)
        for link in _links(cost)
        if cost(link.outer(x, x)) < ceiling
        for shape in _shapes(link, oracle, domain)
        for degrees in (_POLYNOMIALS, _RATIOS)
    ]
    for price, link, shape, degrees in heapq.merge(*attempts, key=lambda attempt: attempt[0]):
        if price >= ceiling:
            break
        ratio = minimax.fit(_thinned(shape.points), *degrees)
        if ratio and is_precise(formula := _formula(link, shape, ratio, x)):
            return formula
    return None
