"""Finds the sums that hold a 1: of `exp(s - max(s))`, taken at once or block by block.

Under `m = maximum(old, max(s))`, a block's own sum may be tiny. The 1 is in that sum, or else
`exp(old - m)` is 1, so it is only `total * exp(old - m) + sum` that is a total again.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace

from autoselect.kernel.abstract import Call
from autoselect.kernel.traces import Peak, Role, Value, combined, of_type, one_of, summed
from autoselect.precision.demands import ABSENT

Standing = tuple[Role, Peak | None]
NONE: Standing = (None, None)
_ALL_AXES = "all"


def _axis(reduction: Call) -> Hashable:
    axis = one_of(reduction.given(1, "axis", Value(of_type(ABSENT))))
    return _ALL_AXES if axis.types == of_type(ABSENT) else axis.key


def of_maximum(call: Call) -> Standing:
    if call.name == "max" and not call.is_pythons:
        return "peak", Peak(one_of(call.given(0, "input", ())).identity, _axis(call))
    first, second = one_of(call.given(0, "x", ())), one_of(call.given(1, "y", ()))
    for own, old in ((second, first), (first, second)):
        if own.role == "peak" and own.peak and own.peak.is_reached and len(call.args) <= 2:
            is_reached = old.constant == -math.inf
            return "peak", own.peak._replace(old=old.identity, is_reached=is_reached)
    return NONE


def _of_difference(left: Value, right: Value) -> Standing:
    if right.role != "peak" or not right.peak:
        return NONE
    if left.identity is right.peak.of:
        return "shifted", right.peak
    return ("fall", right.peak) if left.identity is right.peak.old else NONE


def of_product(left: Value, right: Value) -> Standing:
    for own, other in ((left, right), (right, left)):
        if own.role in ("shifted", "fall"):
            return own.role, own.peak
        if own.role == "decay":
            if other.constant == 0:
                return "nothing", None
            return ("carried" if other.role == "total" else "decayed"), own.peak
    return NONE


def of_exponential(value: Value) -> Standing:
    if value.role == "shifted":
        return "weights", value.peak
    return ("decay", value.peak) if value.role == "fall" else NONE


def of_reduction(call: Call, weights: Value) -> Standing:
    """A sum along another axis than the maximum's need not hold the 1."""
    peak = weights.peak
    if weights.role != "weights" or not peak or _axis(call) not in (peak.axis, _ALL_AXES):
        return NONE
    return ("total", None) if peak.is_reached else ("part", peak)


def _add_to_a_total(left: Value, right: Value) -> bool:
    for own, other in ((left, right), (right, left)):
        if own.role == "total" and (other.role in ("nothing", "carried") or other.constant == 0):
            return True
    return {left.role, right.role} == {"carried", "part"} and left.peak == right.peak


def accumulated(result: Value, terms: Sequence[Value]) -> Value:
    """A sum with weights in it. A block's count as summed only with the earlier blocks."""
    is_whole = any(term.role in ("decayed", "carried") for term in terms)
    sums = {"weight": "summed", "part": "summed" if is_whole else "part"}
    return replace(result, traces=summed(result.traces, sums))


def added(left: Value, right: Value, sign: int) -> Value:
    """`left + sign * right`."""
    result = combined([left, right])
    role, peak = _of_difference(left, right) if sign < 0 else NONE
    if role:
        return replace(result, role=role, peak=peak)
    is_total = sign > 0 and _add_to_a_total(left, right)
    if is_total or "total" in (left.role, right.role):
        lost = dict.fromkeys(("alone", "weight", "part", "summed"), "lost")
        result = replace(result, traces=summed(result.traces, lost))
        return replace(result, role="total" if is_total else None, is_never_subnormal=True)
    if any(trace.tiny == "summed" for trace in result.traces):
        return accumulated(result, [left, right])
    return result
