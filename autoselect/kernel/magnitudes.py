"""Bounds on the size of integers, as polynomials in the sizes of the values that they come from.

Each such source stands for its largest absolute value plus 1, so that no factor is below 1.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from autoselect.kernel.terms import CHOICES, INTEGERS, Term

#: Below this an integer fits int32, with room for the rounding of a bound that is kept in float32.
FITS_INT32 = 2**30
#: The A3 divides int32 in float32, which is exact only for a dividend below this.
DIVIDES_EXACTLY = 2**24
_MOST_LANES = 2**20
_MOST_MONOMIALS = 12
_SIGNED = (*INTEGERS, "int8", "int16")


class Source(NamedTuple):
    """`text` gives it in the kernel, but for an axis of the grid."""

    text: str
    #: For one that the launch shows: a parameter's name, or an axis of the grid.
    at_launch: str | int | None = None
    most: float = math.inf


Monomial = tuple[Source, ...]
Bound = Counter[Monomial]


def _constant(value: int) -> Bound:
    return Counter({(): abs(value)})


def _product(first: Bound, second: Bound) -> Bound:
    found: Bound = Counter()
    for left, a in first.items():
        for right, b in second.items():
            found[tuple(sorted(left + right, key=str))] += a * b
    return found


def value_of(bound: Bound, size: Callable[[Source], float]) -> float:
    return sum(factor * math.prod(map(size, sources)) for sources, factor in bound.items())


def _covers(larger: Bound, smaller: Bound) -> bool:
    """True only if `larger` is never less."""
    left = Counter(larger)
    for sources, needed in sorted(smaller.items(), key=lambda item: -len(item[0])):
        for other in (other for other in left if not Counter(sources) - Counter(other)):
            taken = min(needed, left[other])
            needed, left[other] = needed - taken, left[other] - taken
        if needed:
            return False
    return True


@dataclass(frozen=True)
class Limit:
    """The condition that a bound is below `below`."""

    bound: Bound
    below: int

    @property
    def sources(self) -> set[Source]:
        return {source for sources in self.bound for source in sources}

    @property
    def is_shown_by_a_launch(self) -> bool:
        return all(source.at_launch is not None for source in self.sources)

    def holds(self, size: Callable[[Source], float]) -> bool:
        return value_of(self.bound, size) < self.below

    def text(self, size: Callable[[Source], str]) -> str:
        ordered = sorted(self.bound.items(), key=lambda item: (not item[0], str(item[0])))
        products = [
            " * ".join([*map(size, sources), *([str(n)] if n != 1 or not sources else [])])
            for sources, n in ordered
            if n
        ]
        return f"{' + '.join(products)} < 2**{self.below.bit_length() - 1}"


def simplified(limits: Iterable[Limit]) -> list[Limit]:
    """At most one for each size. Together they imply all that were given."""
    needed: list[Limit] = []
    for limit in sorted(limits, key=lambda each: (each.below, -value_of(each.bound, lambda _: 3))):
        is_implied = any(_covers(other.bound, limit.bound) for other in needed)
        needed += [] if is_implied or limit.holds(lambda source: source.most + 1) else [limit]
    merged: dict[int, Bound] = {}
    for limit in needed:
        merged[limit.below] = merged.get(limit.below, Counter()) | limit.bound
    return [Limit(bound, below) for below, bound in merged.items()]


def _is_whole_part(term: Term) -> bool:
    """Whether it is `a // b * b`."""
    sides = (term.args, term.args[::-1]) if term.op == "mul" else ()
    return any(quotient.op == "div" and quotient.args[1] is other for quotient, other in sides)


def _quotient_in(whole_part: Term) -> Term:
    first, second = whole_part.args
    return first if first.op == "div" and first.args[1] is second else second


class Magnitudes:
    """At one place in a function. `names` holds the terms that can be named there."""

    def __init__(self, names: Mapping[Term, str], traces_scalars: bool) -> None:
        """With `traces_scalars`, a named scalar gives way to what the launch shows of it."""
        self._names, self._traces_scalars = names, traces_scalars
        self._found: dict[Term, Bound | None] = {}

    def of(self, term: Term) -> Bound | None:
        """A tile is a source only as a last resort, since checking it takes a reduction."""
        if term not in self._found:
            steps, own = self._by_steps(term), self._as_a_source(term)
            sources = {source for monomial in steps or () for source in monomial}
            is_shown = all(source.at_launch is not None for source in sources)
            # A quotient is often far below its bound.
            is_traced = self._traces_scalars and is_shown and term.op not in ("div", "cdiv")
            prefers_steps = steps is not None and (
                term.is_tile or is_traced or not sources or not own
            )
            # A name that one branch sets may not exist after the other.
            is_safe = is_shown or term.op != "either"
            self._found[term] = steps if prefers_steps and is_safe else own
        return self._found[term]

    def _as_a_source(self, term: Term) -> Bound | None:
        if term.op in ("program_id", "num_programs") and isinstance(term.value, int):
            return Counter({(Source("", term.value, 2**31),): 1})
        if term.op == "named" and isinstance(term.value, str):
            return Counter({(Source(term.value),): 1})
        if term not in self._names or term.dtype not in _SIGNED:
            return None
        at_launch = str(term.value) if term.op == "parameter" else None
        return Counter({(Source(self._names[term], at_launch),): 1})

    def _lanes(self, start: Term, end: Term) -> Bound | None:
        found = self.of(end)
        if start.literal != 0:  # Triton refuses a negative start.
            return found
        if end.literal is not None or found is None:
            return _constant(end.literal - 1 if end.literal else _MOST_LANES)
        match list(found.items()):
            case [((source,), 1)] if end.op in ("parameter", "named", "argument"):
                return Counter({(source._replace(most=_MOST_LANES),): 1})
        return found

    def _by_steps(self, term: Term) -> Bound | None:
        args = term.args
        if term.op == "compare":
            return _constant(1)
        if not term.is_integer:
            return None
        if _is_whole_part(term):
            return self.of(_quotient_in(term).args[0])
        if (
            term.op == "sub"
            and _is_whole_part(args[1])
            and _quotient_in(args[1]).args[0] is args[0]
        ):
            return self._remainder(*_quotient_in(args[1]).args)
        match term.op:
            case "constant":
                return _constant(term.literal or 0)
            case "lanes":
                return self._lanes(*args)
            case "cast" | "neg" | "div" | "shr":
                return self.of(args[0])
            case "mod":
                return self._remainder(*args)
            case "and" if masks := [a.literal for a in args if a.literal and a.literal > 0]:
                return _constant(min(masks))
            case "add" | "sub" | "mul" | "cdiv":
                return self._combined(term.op, args)
            case "counter":
                return self._combined("choice", args[:2])
            case op if op == "where" or (op in CHOICES and op != "argument"):
                return self._combined("choice", args[op == "where" :])
        return None

    def _remainder(self, dividend: Term, divisor: Term) -> Bound | None:
        return self.of(divisor) or self.of(dividend)

    def _combined(self, op: str, args: tuple[Term, ...]) -> Bound | None:
        bounds = [found for arg in args if (found := self.of(arg)) is not None]
        if len(bounds) < len(args):
            return None
        first, last = bounds[0], bounds[-1]
        found = (
            first | last
            if op == "choice"
            else _product(first, last)
            if op == "mul"
            else first + last
        )
        return found if len(found) <= _MOST_MONOMIALS else None
