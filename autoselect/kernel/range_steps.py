"""The range of what Triton's operators and functions give. One that is not here is unbounded."""

import ast
import functools
import math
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
    **{ast.LShift: operator.lshift, ast.RShift: operator.rshift, ast.Pow: operator.pow},
    **{ast.BitOr: ranges.bitwise_or, ast.BitXor: ranges.bitwise_or},
    ast.Lt: Range.is_below,
    ast.Gt: lambda a, b: b.is_below(a),
    ast.LtE: lambda a, b: ONE - b.is_below(a),
    ast.GtE: lambda a, b: ONE - a.is_below(b),
    ast.Eq: Range.equals,
    ast.NotEq: lambda a, b: ONE - a.equals(b),
}
_MOST_ELEMENTS = 2**20  # Of a tile: Triton's limit.
TILE_SIZE = Range(1, _MOST_ELEMENTS)


def as_range(value: Any) -> Range:
    return value if isinstance(value, Range) else Range()


def result_of(call: Call, grid: Sequence[int]) -> Range | tuple[Range, Range]:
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
        case "min" | "max" if call.is_pythons and len(call.args) > 1:
            choose = ranges.smaller if call.name == "min" else ranges.larger
            return functools.reduce(choose, map(as_range, call.args))
        case "min" | "max" if not call.is_pythons:
            value = replace(as_range(call.given(0, "input")), drift={})
            with_indices = as_range(call.given(2, "return_indices", ZERO))
            if with_indices.is_single:
                return (value, Range(0, _MOST_ELEMENTS)) if with_indices.low else value
        # What is bounded is an integer. A float may be NaN, or be rounded.
        case "zeros_like" if first.size < math.inf:
            return ZERO
        case "clamp" if len(call.args) >= 3 and first.size < math.inf:
            return ranges.smaller(ranges.larger(first, second), as_range(call.args[2]))
        case "interleave" | "join" | "cat":
            return first | second
        case "next_power_of_2" if first.low >= 1 and first.high < math.inf:
            low, high = (1 << (int(end) - 1).bit_length() for end in (first.low, first.high))
            return Range(low, high)
        case "swizzle2d" if len(call.args) == 5 and not any(
            as_range(a).is_unsigned for a in call.args
        ):
            return _swizzled(*map(as_range, call.args))
        case "abs":
            return Range(0, first.size)
        case "argmax" | "argmin":
            return Range(0, _MOST_ELEMENTS)
        case "sum" | "cumsum":
            return first * TILE_SIZE
    return Range()


def _swizzled(i: Range, j: Range, rows: Range, columns: Range, group: Range) -> tuple[Range, Range]:
    """It permutes the places of the matrix, and says nothing of one outside."""
    is_inside = min(i.low, j.low) >= 0 and i.high < rows.low and j.high < columns.low
    if is_inside and group.low > 0:
        return Range(0, rows.high - 1), Range(0, columns.high - 1)
    return Range(), Range()


def _converted(value: Range, dtype: Any) -> Range:
    """A value that does not fit wraps. A float is never bounded, since it may be scaled down."""
    found = re.fullmatch(r"(u?)int(\d\d?)", dtype.leaf) if isinstance(dtype, TritonName) else None
    if found is None:
        return Range()
    bits = int(found[2])
    whole = (
        FLAG if bits == 1 else Range(0, 2**bits - 1) - single(0 if found[1] else 2 ** (bits - 1))
    )
    fits = whole.low <= value.low and value.high <= whole.high
    return replace(value if fits else whole, is_unsigned=bool(found[1]))
