"""What is known of a value in a kernel: its types, and the sites that have a part in it."""

import ast
import functools
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from autoselect.kernel.abstract import Call, flattened
from autoselect.kernel.demands import Typed, Types, promoted
from autoselect.kernel.sites import Spot

# Beside a constant of this size, what a flush to zero loses is below any tolerance.
_ABSORBS = 1e-20
_ALL_AXES = "None"


def of_type(dtype: str) -> Types:
    return frozenset([Typed(dtype)])


class Trace(NamedTuple):
    """A site's part in a value."""

    site: Spot
    #: How a tiny result of the site stands in it. A weight is `exp(s - max(s))`, which has a 1
    #: beside it: once summed it may be stored, and only in a plain sum is it lost beside that 1.
    tiny: Literal["alone", "weight", "summed", "lost"]
    #: Whether missing an exact result would show. For a quotient, only after a further function.
    exact: Literal["shows", "quotient", "lost"]


@dataclass(frozen=True)
class Value:
    types: Types = frozenset()
    #: The arguments that it points into. Its types are then those of their elements.
    pointers: frozenset[str] = frozenset()
    traces: frozenset[Trace] = frozenset()
    #: The expressions that made it, and those that it is the maximum of.
    origins: frozenset[ast.AST] = frozenset()
    peak_of: frozenset[ast.AST] = frozenset()
    #: `s - max(s)`, its exponential, and the sum of those or a constant that absorbs as well.
    role: Literal["shifted", "weights", "total", None] = None
    is_never_subnormal: bool = False
    #: The axis of that maximum, as it is written. A sum along another need not hold the 1.
    axis: str | None = None

    def __or__(self, other: "Value") -> "Value":
        return Value(
            self.types | other.types,
            self.pointers | other.pointers,
            self.traces | other.traces,
            self.origins | other.origins,
            self.peak_of & other.peak_of,
            self.role if self.role == other.role else None,
            self.is_never_subnormal and other.is_never_subnormal,
            self.axis if self.axis == other.axis else None,
        )


def of_number(value: float) -> Value:
    absorbs = abs(value) >= _ABSORBS
    return Value(role="total" if absorbs else None, is_never_subnormal=absorbs or value == 0)


def one_of(values: Any) -> Value:
    """A value, or any in a tuple of them."""
    found: Value = functools.reduce(operator.or_, list(flattened(values)) or [Value()])
    return found


def axis_of(reduction: Call) -> str:
    given = one_of(reduction.given(1, "axis", ()))
    return " ".join(sorted(map(ast.unparse, given.origins))) or _ALL_AXES


def sums_the_peak(total: Call, weights: Value) -> bool:
    return weights.axis is not None and axis_of(total) in (weights.axis, _ALL_AXES)


def combined(values: Sequence[Value]) -> Value:
    """The result of arithmetic on them."""
    traces = frozenset(trace for value in values for trace in value.traces)
    if addresses := tuple(value for value in values if value.pointers):
        return replace(one_of(addresses), traces=traces, origins=frozenset())
    types = functools.reduce(promoted, (value.types for value in values), Types())
    return Value(types, traces=traces)


def summed(traces: Iterable[Trace], tiny: Mapping[str, Any]) -> frozenset[Trace]:
    """`tiny` says what becomes of each state. A sum of weights is not exact as written either."""
    return frozenset(
        Trace(t.site, tiny.get(t.tiny, t.tiny), "lost" if t.tiny == "weight" else t.exact)
        for t in traces
    )


def through_a_function(traces: Iterable[Trace]) -> frozenset[Trace]:
    return frozenset(t._replace(exact="shows") if t.exact == "quotient" else t for t in traces)


def rounded_to_half(traces: Iterable[Trace]) -> frozenset[Trace]:
    return frozenset(trace._replace(exact="lost") for trace in traces)
