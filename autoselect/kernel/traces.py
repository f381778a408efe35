"""What is known of a value in a kernel: its types, and the sites that have a part in it."""

import ast
import functools
import math
import operator
from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from autoselect.kernel.abstract import flattened
from autoselect.kernel.sites import Spot
from autoselect.precision.demands import Typed, Types, promoted

# Beside a constant of this size, what a flush to zero loses is below any tolerance.
_ABSORBS = 1e-20
# From here on, a sum in float16 has no fraction.
_ROUNDS = 2**10
_FOLDS: dict[type, Any] = {
    **{ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul},
    **{ast.Div: operator.truediv, ast.Pow: math.pow, ast.LShift: lambda a, b: a * math.pow(2, b)},
}

#: A place in a softmax. A block's `part` of the total is added to the earlier total, `carried`
#: by `decay = exp(fall)`. A total holds a 1, or is a constant that absorbs as well.
Role = Literal[
    "peak",
    "shifted",
    "weights",
    "total",
    "part",
    "fall",
    "decay",
    "decayed",
    "carried",
    "nothing",
    None,
]


Stage = Literal["own", "scaled", "shifted", "exponent", "weight", "rounded", "mixed", None]
# By the next step. A product keeps a relative error, which a rounding to 16 bits then hides. A sum
# keeps an absolute error, which an exponential makes relative. In a softmax that is only a small
# change of the scores, whatever follows. All else makes it "mixed".
_NEXT_STAGE: dict[str, dict[Stage, Stage]] = {
    "product": {"own": "scaled", "scaled": "scaled", "exponent": "exponent", "weight": "weight"},
    "sum": {"own": "shifted", "shifted": "shifted", "weight": "weight"},
    "exponential": {"own": "exponent", "shifted": "exponent"},
    "softmax": {"own": "weight", "shifted": "weight"},
    "rounding": {"own": "rounded", "scaled": "rounded", "exponent": "exponent", "weight": "weight"},
    "other": {"weight": "weight"},
}


def of_type(dtype: str) -> Types:
    return frozenset([Typed(dtype)])


class Trace(NamedTuple):
    """A site's part in a value."""

    site: Spot
    #: How a tiny result of the site stands in it. A weight is `exp(s - max(s))`, which has a 1
    #: beside it: once summed it may be stored, and only in a plain sum is it lost beside that 1.
    #: Under a running maximum it is a `part`, until the earlier blocks are added.
    tiny: Literal["alone", "weight", "part", "summed", "lost"]
    #: Whether missing an exact result would show. For a quotient, only after a further function.
    exact: Literal["shows", "quotient", "lost"]
    #: Whether a zero's sign may depend on the site's form.
    signs_zero: bool = False
    #: For a chain, what has become of its error. See `advanced`.
    stage: Stage = None


class Peak(NamedTuple):
    """`max(s, axis)`, or `maximum(old, max(s, axis))`. `of` and `old` are identities."""

    of: object
    axis: Hashable
    old: object = None
    #: Whether some element of `s` equals it.
    is_reached: bool = True


@dataclass(frozen=True)
class Value:
    types: Types = frozenset()
    #: The arguments that it points into. Its types are then those of their elements.
    pointers: frozenset[str] = frozenset()
    traces: frozenset[Trace] = frozenset()
    role: Role = None
    #: The maximum that its role refers to.
    peak: Peak | None = None
    is_never_subnormal: bool = False
    #: The number in each of its elements, if the source tells.
    constant: float | None = None
    #: Shared only by values that are the same tensor.
    identity: object = field(default_factory=object, compare=False)
    #: What has been added to it, each as a `term`.
    terms: frozenset[Hashable] = frozenset()

    def term(self, sign: int) -> Hashable:
        return (self.identity, sign) if self.constant is None else self.constant * sign

    @property
    def key(self) -> Hashable:
        return self.identity if self.constant is None else self.constant

    def __or__(self, other: "Value") -> "Value":
        agree = (self.role, self.peak) == (other.role, other.peak)
        return Value(
            self.types | other.types,
            self.pointers | other.pointers,
            self.traces | other.traces,
            self.role if agree else None,
            self.peak if agree else None,
            self.is_never_subnormal and other.is_never_subnormal,
            self.constant if self.constant == other.constant else None,
            self.identity if self.identity is other.identity else object(),
            self.terms | other.terms,
        )


def unrelated(value: Any) -> Any:
    """Without what ties it to other values, which a move or a loop's next pass would undo."""
    if type(value) is tuple:
        return tuple(map(unrelated, value))
    role = None if value.peak else value.role
    return replace(value, role=role, peak=None, identity=object())


def for_next_pass(value: Any) -> Any:
    """A running sum would gather terms for ever."""
    if type(value) is tuple:
        return tuple(map(for_next_pass, value))
    return replace(unrelated(value), terms=frozenset())


def of_number(value: float) -> Value:
    absorbs = abs(value) >= _ABSORBS
    return Value(
        role="total" if absorbs else None,
        is_never_subnormal=absorbs or value == 0,
        constant=None if value != value else value,
    )


def folded(op: type, left: Value, right: Value) -> float | None:
    if op in _FOLDS and left.constant is not None and right.constant is not None:
        with suppress(ArithmeticError, ValueError):
            return of_number(float(_FOLDS[op](left.constant, right.constant))).constant
    return None


def rounds(left: Value, right: Value, sign: int) -> bool:
    """Whether `left + sign * right` adds a large constant, or takes back what was added."""
    is_large = any(_ROUNDS <= abs(side.constant or 0) < math.inf for side in (left, right))
    return is_large or right.term(-sign) in left.terms or left.term(-sign) in right.terms


def one_of(values: Any) -> Value:
    """A value, or any in a tuple of them."""
    found: Value = functools.reduce(operator.or_, list(flattened(values)) or [Value()])
    return found


def combined(values: Sequence[Value]) -> Value:
    """The result of arithmetic on them."""
    traces = frozenset(trace for value in values for trace in value.traces)
    if addresses := tuple(value for value in values if value.pointers):
        return replace(one_of(addresses), traces=traces, identity=object())
    types = functools.reduce(promoted, (value.types for value in values), Types())
    return Value(types, traces=traces)


def summed(traces: Iterable[Trace], tiny: Mapping[str, Any]) -> frozenset[Trace]:
    """`tiny` says what becomes of each state. A sum of weights is not exact as written either."""
    return frozenset(
        t._replace(
            tiny=tiny.get(t.tiny, t.tiny), exact="lost" if t.tiny in ("weight", "part") else t.exact
        )
        for t in traces
    )


def through_a_function(traces: Iterable[Trace]) -> frozenset[Trace]:
    return frozenset(t._replace(exact="shows") if t.exact == "quotient" else t for t in traces)


def without_signs(traces: Iterable[Trace]) -> frozenset[Trace]:
    return frozenset(trace._replace(signs_zero=False) for trace in traces)


def rounded_to_half(traces: Iterable[Trace]) -> frozenset[Trace]:
    return frozenset(trace._replace(exact="lost") for trace in traces)


def advanced(value: Value, step: str) -> Value:
    """With each chain's stage as it is after such a step."""

    def after(trace: Trace) -> Trace:
        if trace.stage in (None, "rounded"):
            return trace
        return trace._replace(stage=_NEXT_STAGE[step].get(trace.stage, "mixed"))

    return replace(value, traces=frozenset(map(after, value.traces)))


def as_exponent(value: Value, is_shifted_by_peak: bool) -> Value:
    """A chain's tiny value gives 1 as 0 does. Less the peak, its exact ones matter no more."""

    def after(trace: Trace) -> Trace:
        if trace.stage not in ("own", "shifted"):
            return trace
        return trace._replace(tiny="lost", exact="lost" if is_shifted_by_peak else trace.exact)

    step = "softmax" if is_shifted_by_peak else "exponential"
    return advanced(replace(value, traces=frozenset(map(after, value.traces))), step)


def compounded(result: Value, left: Value, right: Value, spared: Stage) -> Value:
    """A chain's error that is on both sides of a step grows with each such step, as in a loop."""
    first, second = ({t.site for t in side.traces if t.stage} for side in (left, right))
    traces = (
        t._replace(stage="mixed") if t.site in first & second and t.stage != spared else t
        for t in result.traces
    )
    return replace(result, traces=frozenset(traces))
