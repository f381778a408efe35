"""The file that `run --record` writes. All of it is data: none is ever run."""

import json
import math
import reprlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from autoselect.core.errors import InputError
from autoselect.core.files import check_replaceable, head_of, not_ours, read_limited
from autoselect.tools.recording.description import MAX_DEPTH, MAX_ITEMS, MAX_TEXT, OPTIONS
from autoselect.tools.recording.limit import MAX_LAUNCHES

FORMAT = 1
MAX_BYTES = 32 * 2**20
_MAX_PATH = 4096

Item = TypeVar("Item")


@dataclass
class RecordedLaunch:
    #: None if the launch failed before its grid was worked out.
    grid: list[int] | None
    arguments: dict[str, Any]
    options: dict[str, Any]
    calls: int = 0
    #: Those past the limit that were most like it.
    similar_calls: int = 0


@dataclass
class RecordedKernel:
    name: str
    file: str
    #: With those that no launch accounts for.
    calls: int
    launches: list[RecordedLaunch]


def to_bytes(kernels: Iterable[RecordedKernel]) -> bytes:
    """One line a launch, so that a diff shows what changed."""
    blocks = []
    for kernel in kernels:
        head = json.dumps({"name": kernel.name, "file": kernel.file, "calls": kernel.calls})
        launches = ",".join(f"\n  {json.dumps(vars(launch))}" for launch in kernel.launches)
        blocks.append(f'\n {head[:-1]}, "launches": [{launches}\n ]}}')
    return f'{{"format": {FORMAT}, "recorded_kernels": [{",".join(blocks)}\n]}}\n'.encode()


def _is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 2**63


def _is_text(value: Any, limit: int = MAX_TEXT) -> bool:
    return type(value) is str and len(value) <= limit


def _is_list(value: Any, limit: int, is_item: Callable[[Any], bool] = lambda _: True) -> bool:
    return type(value) is list and len(value) <= limit and all(map(is_item, value))


def _is_argument(value: Any, depth: int = 0) -> bool:
    match value:
        case None | bool():
            return True
        case int():
            return abs(value) < 2**64
        case float():
            return math.isfinite(value)
        case list() if depth < MAX_DEPTH:
            return _is_list(value, MAX_ITEMS, lambda item: _is_argument(item, depth + 1))
        case {"tensor": dtype}:
            return _is_text(dtype) and _is_list(value.get("shape"), MAX_ITEMS, _is_count)
        case {"float": text}:
            return text in ("nan", "inf", "-inf")
        case {"dtype": text} | {"other": text}:
            return _is_text(text)
    return _is_text(value)


def _is_grid(value: Any) -> bool:
    return value is None or (value != [] and _is_list(value, 3, _is_count))


def _field(holder: Any, name: str, is_valid: Callable[[Any], bool], wanted: str) -> Any:
    if type(holder) is not dict:
        raise InputError(f"should be an object, not {reprlib.repr(holder)[:40]}")
    if name not in holder:
        raise InputError(f"lacks {name!r}")
    if not is_valid(holder[name]):
        raise InputError(f"{name[:60]} should be {wanted}, not {reprlib.repr(holder[name])[:40]}")
    return holder[name]


def _each(values: Sequence[Any], what: str, read: Callable[[Any], Item]) -> list[Item]:
    items = []
    for number, value in enumerate(values, 1):
        try:
            items.append(read(value))
        except InputError as error:
            raise InputError(f"{what} {number}: {error}") from None
    return items


def _launch(value: Any) -> RecordedLaunch:
    """Unknown fields and options are ignored, so a later release may add some."""
    arguments = _field(value, "arguments", lambda v: type(v) is dict, "an object")
    for name in arguments:
        _field(arguments, name, _is_argument, "a value, a tensor or a dtype")
    given = _field(value, "options", lambda v: type(v) is dict, "an object")
    options = {
        name: _field(given, name, _is_count, "a whole number")
        if kind is int
        else _field(given, name, lambda v: type(v) is bool, "true or false")
        for name, kind in OPTIONS.items()
        if name in given
    }
    return RecordedLaunch(
        _field(value, "grid", _is_grid, "1 to 3 whole numbers"),
        arguments,
        options,
        _field(value, "calls", lambda v: _is_count(v) and v > 0, "a whole number above 0"),
        _field(value, "similar_calls", _is_count, "a whole number"),
    )


def _kernel(value: Any) -> RecordedKernel:
    within_limit = f"a list of at most {MAX_LAUNCHES}"
    launches = _field(value, "launches", lambda v: _is_list(v, MAX_LAUNCHES), within_limit)
    return RecordedKernel(
        _field(value, "name", lambda v: _is_text(v, _MAX_PATH), "text"),
        _field(value, "file", lambda v: _is_text(v, _MAX_PATH), "a path"),
        _field(value, "calls", _is_count, "a whole number"),
        _each(launches, "launch", _launch),
    )


def _read(path: Path) -> list[RecordedKernel]:
    content = read_limited(path, MAX_BYTES)
    try:
        document = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: damaged, or not a record of launches: {error}") from None
    if type(document) is not dict or "recorded_kernels" not in document:
        raise InputError(f"{path}: not a record of launches; `autoselect run --record` writes one")
    if type(found := document.get("format")) is not int or found != FORMAT:
        raise InputError(
            f"{path}: its format is {reprlib.repr(found)}, and this release reads format {FORMAT}; "
            "upgrade autoselect, or record again"
        )
    try:
        kernels = _field(document, "recorded_kernels", lambda v: type(v) is list, "a list")
        return _each(kernels, "kernel", _kernel)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def read(path: Path) -> list[RecordedKernel]:
    """All of a record, or an InputError that says what is wrong with it."""
    with suppress(MemoryError):  # What was read is freed before the message is made.
        return _read(path)
    raise InputError(f"{path}: too large for the memory that this process may use")


def check_is_record(path: Path, inputs: Iterable[Path]) -> None:
    """Refuse an input, and any other file with content unless all of it is a record."""
    check_replaceable(path, "a record", "", inputs)
    if path.is_file() and head_of(path).strip():
        try:
            read(path)
        except InputError:
            raise not_ours(path, "a record") from None
