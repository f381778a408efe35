"""Arithmetic on ranges of integers. A float, or anything else unknown, has the whole range."""

import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace


@dataclass(frozen=True)
class Range:
    low: float = -math.inf
    high: float = math.inf
    #: If it is a loop variable plus something: the range of that, by the variable's mark.
    drift: Mapping[Hashable, "Range"] = field(default_factory=dict)
    #: Whether its type may have no sign, so that it wraps below 0.
    is_unsigned: bool = False

    @property
    def is_single(self) -> bool:
        return self.low == self.high

    @property
    def size(self) -> float:
        return max(abs(self.low), abs(self.high))

    def __or__(self, other: "Range") -> "Range":
        shared = {
            mark: d | other.drift[mark] for mark, d in self.drift.items() if mark in other.drift
        }
        is_unsigned = self.is_unsigned or other.is_unsigned
        return Range(min(self.low, other.low), max(self.high, other.high), shared, is_unsigned)

    def within(self, limit: "Range") -> "Range":
        low = min(max(self.low, limit.low), self.high)
        return replace(self, low=low, high=max(min(self.high, limit.high), low))

    def __neg__(self) -> "Range":
        return Range(-self.high, -self.low)

    def __add__(self, other: "Range") -> "Range":
        drift = {
            mark: own + replace(second, drift={})
            for first, second in ((other, self), (self, other))
            for mark, own in first.drift.items()
        }
        return Range(self.low + other.low, self.high + other.high, drift)

    def __sub__(self, other: "Range") -> "Range":
        return self + -other

    def __mul__(self, other: "Range") -> "Range":
        return _corners(self, other, lambda a, b: a * b if a and b else 0)

    def __floordiv__(self, other: "Range") -> "Range":
        """A tensor's quotient is rounded towards 0, and a constant's down."""
        if other.low <= 0 or math.inf in (self.size, other.high):
            return self | ZERO if self.low >= 0 <= other.low else Range(-self.size, self.size)
        down = _corners(self, other, lambda a, b: a // b)
        return down if self.low >= 0 else down + Range(0, 1)

    def __mod__(self, other: "Range") -> "Range":
        if self.low < 0 or other.low < 0:
            return Range(-other.size, other.size)
        if self.is_single and other.is_single and other.low:
            return single(self.low % other.low)
        return Range(0, min(self.high, other.high))

    def __and__(self, other: "Range") -> "Range":
        limits = [each.high for each in (self, other) if each.low >= 0]
        return Range(0, min(limits)) if limits else Range()

    def __pow__(self, other: "Range") -> "Range":
        if self.low < 1 or other.low < 0 or self.high >= 2**32 or other.high >= 32:
            return Range()
        return Range(self.low**other.low, self.high**other.high)

    def __lshift__(self, other: "Range") -> "Range":
        return self * _power_of_two(other)

    def __rshift__(self, other: "Range") -> "Range":
        return self // _power_of_two(other)

    def is_below(self, other: "Range") -> "Range":
        return Range(int(self.high < other.low), int(self.low < other.high))

    def equals(self, other: "Range") -> "Range":
        overlaps = self.low <= other.high and other.low <= self.high
        return Range(int(overlaps and self.is_single and other.is_single), int(overlaps))


def single(value: float) -> Range:
    return Range(value, value)


ZERO, ONE, FLAG = single(0), single(1), Range(0, 1)


def _corners(first: Range, second: Range, function: Callable[[float, float], float]) -> Range:
    ends = [function(a, b) for a in (first.low, first.high) for b in (second.low, second.high)]
    return Range(min(ends), max(ends))


def _power_of_two(exponent: Range) -> Range:
    return (
        Range(2**exponent.low, 2**exponent.high)
        if 0 <= exponent.low <= exponent.high < 64
        else Range()
    )


def smaller(first: Range, second: Range) -> Range:
    return Range(min(first.low, second.low), min(first.high, second.high))


def larger(first: Range, second: Range) -> Range:
    return -smaller(-first, -second)


def bitwise_or(first: Range, second: Range) -> Range:
    """It bounds an exclusive or too."""
    if first.low < 0 or second.low < 0:
        return Range()
    return FLAG if max(first.high, second.high) <= 1 else Range(0, first.high + second.high)
