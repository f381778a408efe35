"""Dataclasses to and from JSON values. What is read is checked against the annotations."""

import dataclasses
import functools
import math
import reprlib
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeVar

from autoselect.core.errors import InputError
from autoselect.selection.recipe import Signed

Record = TypeVar("Record")
Reader = Callable[[Any], Any]


def to_json(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return [to_json(item) for item in value]
    if hasattr(value, "__dataclass_fields__"):
        return {name: to_json(getattr(value, name)) for name in value.__dataclass_fields__}
    return value


def _checked(is_valid: Callable[[Any], bool], wanted: str, convert: Reader = lambda v: v) -> Reader:
    def read(value: Any) -> Any:
        if not is_valid(value):
            raise InputError(f"should be {wanted}, not {reprlib.repr(value)[:40]}")
        return convert(value)

    return read


def _is_text(value: Any) -> bool:
    # JSON can hold a lone surrogate, which no output could encode.
    return type(value) is str and (
        value.isascii() or value.encode(errors="ignore").decode() == value
    )


_SCALARS: dict[Any, Reader] = {
    str: _checked(_is_text, "text"),
    bool: _checked(lambda v: type(v) is bool, "true or false"),
    int: _checked(lambda v: type(v) is int and 0 <= v < 2**63, "a whole number"),
    float: _checked(
        lambda v: (type(v) is float and 0 <= v < math.inf) or (type(v) is int and 0 <= v < 2**63),
        "a number of at least 0",
        float,
    ),
    Signed: _checked(lambda v: type(v) in (float, int) and abs(v) < 1e308, "a number", float),
}


def _dataclass_reader(kind: Any) -> Reader:
    readers = {name: _reader(hint) for name, hint in typing.get_type_hints(kind).items()}
    required = {f.name for f in dataclasses.fields(kind) if f.default is dataclasses.MISSING}

    def read(value: dict[str, Any]) -> Any:
        if missing := required - value.keys():
            raise InputError(f"lacks {min(missing)!r}")
        fields = {}
        for name in readers.keys() & value.keys():
            try:
                fields[name] = readers[name](value[name])
            except InputError as error:
                raise InputError(f"{name} {error}") from None
        return kind(**fields)

    return _checked(lambda v: type(v) is dict, "an object", read)


@functools.cache
def _reader(hint: Any) -> Reader:
    origin, args = typing.get_origin(hint), typing.get_args(hint)
    if origin is None:
        return _SCALARS.get(hint) or _dataclass_reader(hint)
    if origin is Literal:
        return _checked(lambda v: v in args, f"one of {', '.join(args)}")
    inner = _reader(args[-1] if origin is Mapping else args[0])
    if origin in (types.UnionType, typing.Union):
        return lambda v: None if v is None else inner(v)
    if origin in (tuple, list):
        return _checked(lambda v: type(v) is list, "a list", lambda v: origin(map(inner, v)))
    return _checked(
        lambda v: type(v) is dict,
        "an object",
        lambda v: {_SCALARS[str](name): inner(item) for name, item in v.items()},
    )


def from_json(kind: type[Record], value: Any) -> Record:
    """Fields that `kind` does not have are ignored, so a later release may add some."""
    return typing.cast(Record, _reader(typing.cast(Any, kind))(value))
