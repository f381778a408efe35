"""What a name in host code can be known to hold, beside constants and tuples."""

import ast
import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from autoselect.formula.scope import UNKNOWN
from autoselect.tools.advice.stated import Type


class Size(Enum):
    """What a number follows."""

    #: Nothing, or it is capped by a constant.
    FIXED = auto()
    #: It is at most the number of cores.
    CORES = auto()
    #: An argument of the host function.
    GIVEN = auto()
    #: A dimension that the model fixes.
    WIDTH = auto()
    #: A dimension that may be either.
    SHAPE = auto()
    #: The batch or the sequence.
    BATCH = auto()
    UNKNOWN = auto()


OF_TENSORS = (Size.BATCH, Size.SHAPE, Size.WIDTH)
_BOUNDED = (Size.FIXED, Size.CORES)


@dataclass(frozen=True)
class Number:
    #: int, float or bool, if that is certain.
    kind: type | None = None
    size: Size = Size.UNKNOWN
    #: Whether it is one of a tensor's dimensions, and not computed from them.
    is_dimension: bool = False


@dataclass(frozen=True)
class Tensor:
    dtype: Type | None = None
    shape: tuple[object, ...] | None = None
    #: What its first dimension follows, where the shape is unknown.
    leading: Size = Size.SHAPE
    is_contiguous: bool = False
    #: Along its last dimension.
    has_unit_stride: bool = False
    #: A parameter may be anything else, such as None.
    is_certain: bool = True


@dataclass(frozen=True)
class Axes:
    """A shape or strides, of unknown length."""

    first: object
    middle: object
    last: object

    def unpacked(self, count: int) -> tuple[object, ...]:
        if count < 2:
            return (self.middle,) * count
        return (self.first, *[self.middle] * (count - 2), self.last)


@dataclass(frozen=True)
class Table:
    """A dict with strings for keys. `rest` stands for the values of any other keys."""

    items: dict[str, object]
    rest: object = None


@dataclass(frozen=True)
class Dotted:
    """A global that was not read, such as `torch.empty`."""

    path: str


#: By name. A key that starts with `?` holds the outcome of a test instead.
Variables = dict[str, object]


def as_number(value: object) -> Number:
    if isinstance(value, int | float):
        return Number(type(value), Size.FIXED)
    return value if isinstance(value, Number) else Number()


def _agreed(first: Any, second: Any, otherwise: Any = None) -> Any:
    """By their text, since 1 equals 1.0 and True."""
    return first if first is second or repr(first) == repr(second) else otherwise


def _either(a: object, b: object) -> object:
    if _agreed(a, b, UNKNOWN) is a:
        return a
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        shape = _either(a.shape, b.shape)
        return Tensor(
            _agreed(a.dtype, b.dtype),
            shape if isinstance(shape, tuple) else None,
            _agreed(a.leading, b.leading, Size.SHAPE),
            a.is_contiguous and b.is_contiguous,
            a.has_unit_stride and b.has_unit_stride,
            a.is_certain and b.is_certain,
        )
    if isinstance(a, tuple) and isinstance(b, tuple) and len(a) == len(b):
        return tuple(map(_either, a, b))
    if isinstance(a, Number | int | float) and isinstance(b, Number | int | float):
        x, y = as_number(a), as_number(b)
        mixed = Size.SHAPE if x.size in OF_TENSORS and y.size in OF_TENSORS else Size.UNKNOWN
        return Number(_agreed(x.kind, y.kind), _agreed(x.size, y.size, mixed))
    return UNKNOWN


def joined(values: Iterable[object]) -> object:
    """What is true of them all."""
    return functools.reduce(_either, list(values) or [UNKNOWN])


def merged(paths: Sequence[Variables]) -> Variables:
    names = dict.fromkeys(name for path in paths for name in path)
    return {name: joined(path.get(name, UNKNOWN) for path in paths) for name in names}


_FOLDS: dict[type[ast.AST], Callable[[Any, Any], object]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.RShift: operator.rshift,
    ast.LShift: lambda a, b: a << b if b < 64 else None,
    ast.Pow: lambda a, b: a**b if abs(b) <= 256 else None,
}


def _size_of(op: ast.AST, a: Size, b: Size) -> Size:
    if isinstance(op, ast.Add | ast.Mult):
        if grown := [size for size in OF_TENSORS if size in (a, b)]:
            is_a_width = grown == [Size.WIDTH] and not {a, b} <= {Size.WIDTH, *_BOUNDED}
            return Size.SHAPE if is_a_width else grown[0]
        return Size.FIXED if a in _BOUNDED and b in _BOUNDED else Size.UNKNOWN
    if isinstance(op, ast.Sub | ast.Div | ast.FloorDiv | ast.RShift) and b in _BOUNDED:
        return a
    if isinstance(op, ast.Div | ast.FloorDiv) and a in OF_TENSORS:
        if b is Size.GIVEN:  # Which may be the batch.
            return Size.SHAPE
        return a if (a, b) == (Size.BATCH, Size.WIDTH) else Size.UNKNOWN
    return Size.FIXED if a in _BOUNDED and b in _BOUNDED else Size.UNKNOWN


def operated(op: ast.AST, a: object, b: object) -> object:
    if isinstance(a, int | float) and isinstance(b, int | float):
        with suppress(ArithmeticError, KeyError, TypeError, ValueError):
            found = _FOLDS[type(op)](a, b)
            if isinstance(found, float) or (isinstance(found, int) and abs(found) < 2**128):
                return found
        return UNKNOWN
    x, y = as_number(a), as_number(b)
    kind: type | None = None
    if x.kind and y.kind:
        kind = float if float in (x.kind, y.kind) or isinstance(op, ast.Div) else int
        is_signed = isinstance(op, ast.Pow) and not (isinstance(b, int) and b >= 0)
        if kind is int and (is_signed or x.kind is y.kind is bool):
            kind = None
    return Number(kind, _size_of(op, x.size, y.size))


def extreme(is_least: bool, values: Sequence[object]) -> object:
    """`min` or `max`."""
    constants = [value for value in values if isinstance(value, int | float)]
    if len(constants) == len(values):
        return (min if is_least else max)(constants)
    # A floor of 1 only keeps a grid from being empty.
    numbers = [as_number(value) for value in values if is_least or value != 1]
    sizes = {number.size for number in numbers}
    if len(sizes) == 1:
        first = [*sizes]
    elif is_least:
        first = [size for size in (Size.CORES, Size.FIXED) if size in sizes]
        first += [Size.SHAPE] * (sizes <= {*OF_TENSORS})
    else:
        first = [size for size in OF_TENSORS if size in sizes]
    kinds = {as_number(value).kind for value in values}
    return Number(kinds.pop() if len(kinds) == 1 else None, [*first, Size.UNKNOWN][0])


def _ceiling_quotient(a: object, b: object) -> object:
    if isinstance(a, int) and isinstance(b, int) and b > 0:
        return -(-a // b)
    return operated(ast.FloorDiv(), as_number(a), as_number(b))


def _next_power_of_2(value: object) -> object:
    if isinstance(value, int) and value > 0:
        return 1 << (value - 1).bit_length()
    size = as_number(value).size
    # A batch that is rounded like this takes only a few values.
    return Number(int, {Size.BATCH: Size.SHAPE, Size.CORES: Size.FIXED}.get(size, size))


def _converted(kind: type, value: object) -> object:
    if isinstance(value, int | float | str):
        with suppress(ArithmeticError, ValueError):
            return kind(value)
    return Number(kind, Size.FIXED if kind is bool else as_number(value).size)


def of_function(name: str, arguments: Sequence[object]) -> object:
    """The result of one of Python's or Triton's functions of numbers."""
    match name, arguments:
        case "constexpr", [value]:
            return value
        case "cdiv", [a, b]:
            return _ceiling_quotient(a, b)
        case "next_power_of_2", [value]:
            return _next_power_of_2(value)
        case "min" | "max", [_, _, *_]:
            return extreme(name == "min", arguments)
        case "ceil" | "floor", [float(value)] if math.isfinite(value):
            return getattr(math, name)(value)
        case "ceil" | "floor", [value]:
            return Number(int, as_number(value).size)
        case "int" | "float" | "bool", [value]:
            return _converted({"int": int, "float": float, "bool": bool}[name], value)
    return UNKNOWN
