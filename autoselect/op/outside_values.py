"""What a user's reference reads besides its arguments. A kernel has those values compiled in."""

import builtins
import dis
import functools
import inspect
import itertools
import sys
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from autoselect.torch_internals import writes_to

Reader = Callable[[], object]

#: Every call checks each one, so a reference that can reach more always runs as it is.
MAX_WATCHED = 256
_LIBRARIES = {*sys.stdlib_module_names, "torch", "numpy", "triton", "autoselect"} - {"__main__"}
_COMPARED_BY_VALUE = (int, float, str, bytes, MethodType)


def _is_library_code(value: Any) -> bool:
    if isinstance(value, ModuleType):
        return value.__name__.partition(".")[0] in _LIBRARIES
    if isinstance(value, MethodType):
        return False
    if isinstance(value, FunctionType | type):
        return str(value.__module__).partition(".")[0] in _LIBRARIES
    return inspect.isroutine(value) or (_is_ours(value) and not hasattr(value, "_outside"))


def _is_ours(value: object) -> bool:
    return type(value).__module__.startswith("autoselect.")


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _contents(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # The enclosing function has not assigned it yet.
        return None


class _Walk:
    """Finds a reader for each variable, item and attribute that a function can reach."""

    def __init__(self) -> None:
        self._seen: dict[int, object] = {}

    def below(self, value: Any, names: frozenset[str] = frozenset()) -> Iterator[Reader]:
        """`names` are the attributes that the code on the way here mentions."""
        if id(value) in self._seen or _is_library_code(value):
            return
        self._seen[id(value)] = value
        if isinstance(value, FunctionType):
            names |= {i.argval for i in _instructions(value.__code__) if i.opcode in dis.hasname}
        if isinstance(value, MethodType):
            names |= set(getattr(getattr(value.__func__, "__code__", None), "co_names", ()))
        for part in self._fixed_parts(value):
            yield from self.below(part, names)
        for read in self._changeable_parts(value, names):
            if not _is_library_code(part := read()):
                yield read
                yield from self.below(part, names)

    def _fixed_parts(self, value: Any) -> list[object]:
        if isinstance(value, FunctionType):
            return [value.__defaults__, *(value.__kwdefaults__ or {}).values()]
        if isinstance(value, functools.partial):
            return [value.func, value.args, *value.keywords.values()]
        if isinstance(value, MethodType):
            return [value.__func__, value.__self__]
        if isinstance(value, tuple):
            return list(value)
        if _is_ours(value):  # Another op of the user's.
            return list(value._outside.functions)
        if callable(value) and not isinstance(value, type):
            return [getattr(value, name, None) for name in ("forward", "__call__")]
        return []

    def _changeable_parts(self, value: Any, names: frozenset[str]) -> Iterator[Reader]:
        bind = functools.partial
        if isinstance(value, FunctionType):
            loads = {i.argval for i in _instructions(value.__code__) if i.opname == "LOAD_GLOBAL"}
            unbuilt = loads - (vars(builtins).keys() - value.__globals__.keys())
            yield from (bind(value.__globals__.get, name) for name in unbuilt)
            yield from (bind(_contents, cell) for cell in value.__closure__ or ())
        elif isinstance(value, torch.Tensor):
            yield from () if value.is_inference() else [bind(writes_to, value)]
        elif isinstance(value, np.ndarray):
            yield value.tobytes
        elif isinstance(value, dict):
            yield value.__len__
            yield from (bind(value.get, key) for key in value)
        elif isinstance(value, list | set):
            yield value.__len__
            yield from (bind(_item, value, k) for k in range(len(value)))
        elif isinstance(value, ModuleType | type):
            yield from (bind(getattr, value, n, None) for n in names if n in dir(value))
        elif not _is_ours(value) and not isinstance(value, _COMPARED_BY_VALUE):
            own = getattr(value, "__dict__", {}).keys() | names & set(dir(value))
            yield from (bind(getattr, value, name, None) for name in own)


def _item(values: list[Any] | set[Any], position: int) -> object:
    return next(itertools.islice(values, position, None), None)


class OutsideValues:
    def __init__(self, *functions: object) -> None:
        self.functions = functions
        self.exist = next(_Walk().below(functions), None) is not None

    @functools.cached_property
    def _at_first_use(self) -> list[tuple[Reader, object]]:
        readers = itertools.islice(_Walk().below(self.functions), MAX_WATCHED + 1)
        return [(read, read()) for read in readers]

    def may_have_changed(self) -> bool:
        """Since this was first asked."""
        for read, then in self._at_first_use:
            now = read()
            is_comparable = type(now) is type(then) and isinstance(then, _COMPARED_BY_VALUE)
            if now is not then and not (is_comparable and now == then):
                return True
        return len(self._at_first_use) > MAX_WATCHED
