"""A launch as JSON values. Of a tensor, only its dtype and shape are read."""

import functools
import inspect
import math
import numbers
import operator
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

#: Those that change the compiled program, each with its type.
OPTIONS = {"num_warps": int, "num_stages": int, "multibuffer": bool, "enable_fp_fusion": bool}
MAX_TEXT, MAX_ITEMS, MAX_DEPTH = 200, 64, 3
_OWN_FILES = ("<autoselect-", f"{Path(__file__).resolve().parents[2]}{os.sep}")

Description = dict[str, Any]


def sizes_of(grid: Any) -> list[int] | None:
    with suppress(Exception):
        if isinstance(grid, tuple | list) and 1 <= len(grid) <= 3:
            sizes = [int(operator.index(size)) for size in grid]
            return sizes if all(0 <= size < 2**63 for size in sizes) else None
    return None


def _name_of(dtype: object) -> str:
    return str(dtype).rpartition(".")[2][:MAX_TEXT]


def _value(value: Any, depth: int = 0) -> Any:
    kind = type(value).__name__
    if value is None or isinstance(value, bool):
        return value
    with suppress(Exception):
        if hasattr(value, "data_ptr"):
            shape = [int(size) for size in getattr(value, "shape", ())]
            return {"tensor": _name_of(value.dtype), "shape": shape[:MAX_ITEMS]}
        if isinstance(value, numbers.Integral) and abs(int(value)) < 2**64:
            return int(value)
        if isinstance(value, float):
            return float(value) if math.isfinite(value) else {"float": str(float(value))}
        if type(value) is str and len(value) <= MAX_TEXT and "/" not in value:  # Never a path.
            return value
        if isinstance(value, tuple) and len(value) <= MAX_ITEMS and depth < MAX_DEPTH:
            return [_value(item, depth + 1) for item in value]
        if type(value).__module__.startswith("triton."):
            if kind == "constexpr":
                return _value(value.value, depth)
            if kind == "dtype":
                return {"dtype": _name_of(value)}
    return {"other": kind[:MAX_TEXT]}


def _roughly(value: Any) -> Any:
    if isinstance(value, dict):
        return value.get("tensor", value)
    if isinstance(value, list):
        return list(map(_roughly, value))
    return value.bit_length() if type(value) is int else "float" if type(value) is float else value


class Kernel:
    """Equal by file and name, since the interpreter launches a copy of the function."""

    def __init__(self, function: Any) -> None:
        code = function.__code__
        file = os.path.realpath(code.co_filename)
        self.place = file, code.co_name
        self.is_own = code.co_filename.startswith(_OWN_FILES) or file.startswith(_OWN_FILES)
        every = inspect.signature(function).parameters.values()
        named = [p for p in every if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self._names = [p.name for p in named]
        self._positional = [p.name for p in named if p.kind is not p.KEYWORD_ONLY]
        self._defaults = {p.name: p.default for p in named if p.default is not p.empty}
        self._constexprs = {p.name for p in named if "constexpr" in str(p.annotation)}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Kernel) and self.place == other.place

    def __hash__(self) -> int:
        return hash(self.place)

    def describe(
        self, args: Sequence[Any], keywords: Mapping[str, Any], grid: list[int] | None
    ) -> Description | None:
        """None if an argument is missing."""
        given = {**self._defaults, **keywords, **dict(zip(self._positional, args, strict=False))}
        if not given.keys() >= {*self._names}:
            return None
        arguments = {name: _value(given[name]) for name in self._names}
        options = {
            name: kind(value)
            for name, kind in OPTIONS.items()
            if isinstance(value := keywords.get(name), int) and 0 <= value < 2**31
            if name not in arguments
        }
        return {"grid": grid, "arguments": arguments, "options": options}

    def likeness(self, launch: Description) -> str:
        """Equal for the same types, constexprs and options, with integers of the same width."""
        arguments = launch["arguments"].items()
        rough = [value if n in self._constexprs else _roughly(value) for n, value in arguments]
        return repr((rough, launch["options"], _roughly(launch["grid"])))


_kernel = functools.lru_cache(maxsize=4096)(Kernel)


def kernel_under(launcher: Any) -> Kernel | None:
    """None for one of autoselect's own. Each of Triton's wrappers holds the next in `fn`."""
    with suppress(Exception):
        while not inspect.isfunction(launcher):
            launcher = launcher.fn
        return None if (kernel := _kernel(launcher)).is_own else kernel
    return None
