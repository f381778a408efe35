"""The range of what Triton's operators and functions give. One that is not here is unbounded."""

import ast
import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from autoselect.formula.scope import TritonName
from autoselect.kernel import ranges
from autoselect.kernel.abstract import Call
from autoselect.kernel.ranges import FLAG, ONE, ZERO, Range, single

OPERATORS: dict[type, Callable[[Range, Range], Range]] = {
    **{ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul},
    **{ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.BitAnd: operator.and_},
    **{ast.LShift: operator.lshift, ast.RShift: operator.rshift},
    **{ast.BitOr: ranges.bitwise_or, ast.BitXor: ranges.bitwise_or},
    ast.Lt: Range.is_below,
    ast.Gt: lambda a, b: b.is_below(a),
    ast.LtE: lambda a, b: ONE - b.is_below(a),
    ast.GtE: lambda a, b: ONE - a.is_below(b),
    ast.Eq: Range.equals,
    ast.NotEq: lambda a, b: ONE - a.equals(b),
}
_MOST_ELEMENTS = 2**20  # Of a tile: Triton's limit.


def as_range(value: Any) -> Range:
    return value if isinstance(value, Range) else Range()


def result_of(call: Call, grid: Sequence[int]) -> Range:
    """Of a function that is given no pointer."""
    first = as_range(next(iter(call.values), None))
    second = as_range(call.args[1]) if len(call.args) > 1 else Range()
    match call.name:
        case "program_id" | "num_programs" if first.is_single:
            count = grid[int(first.low)]
            return Range(0, max(count - 1, 0)) if call.name == "program_id" else single(count)
        case "arange":
            return as_range(call.given(0, "start")) | (as_range(call.given(1, "end")) - ONE)
        case "to" | "cast":
            return _converted(as_range(call.given(0, "input")), call.given(1, "dtype"))
        case "zeros" | "full":
            is_full = call.name == "full"
            value = as_range(call.given(1, "value")) if is_full else ZERO
            return _converted(value, call.given(1 + is_full, "dtype"))
        case "cdiv":
            return (first + second - ONE) // second
        case "minimum":
            return ranges.smaller(first, second)
        case "maximum":
            return ranges.larger(first, second)
        case "min" | "max" if len(call.args) <= 2 and "return_indices" not in call.keywords:
            if call.is_pythons:
                return (ranges.smaller if call.name == "min" else ranges.larger)(first, second)
            return replace(first, drift={})
        case "abs":
            return Range(0, first.size)
        case "argmax" | "argmin":
            return Range(0, _MOST_ELEMENTS)
        case "sum" | "cumsum":
            return first * Range(1, _MOST_ELEMENTS)
    return Range()


def _converted(value: Range, dtype: Any) -> Range:
    """A value that does not fit wraps. A float is never bounded, since it may be scaled down."""
    found = re.fullmatch(r"(u?)int(\d\d?)", dtype.leaf) if isinstance(dtype, TritonName) else None
    if found is None:
        return Range()
    bits = int(found[2])
    whole = (
        FLAG if bits == 1 else Range(0, 2**bits - 1) - single(0 if found[1] else 2 ** (bits - 1))
    )
    return value if whole.low <= value.low and value.high <= whole.high else whole
