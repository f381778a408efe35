"""Reads each `kernel[grid](...)`: what it gives the kernel, and its grid."""

import ast
import functools
from collections.abc import Iterable, Iterator

from autoselect.formula.scope import UNKNOWN, TritonName
from autoselect.kernel.functions import Function, assigned_value, parameters_of
from autoselect.tools.advice import callers, stated
from autoselect.tools.advice.files import FileScope, scope_of
from autoselect.tools.advice.findings import Request
from autoselect.tools.advice.host import names, values
from autoselect.tools.advice.host.expressions import Callee
from autoselect.tools.advice.host.program import Program, program_of
from autoselect.tools.advice.host.values import Number, Size, Table, Tensor, Variables
from autoselect.tools.advice.launches import Grid, Launch, LaunchCall, Programs
from autoselect.tools.advice.stated import Stated, Type

# Of a call with more, only what they all share is kept.
_MAX_LAUNCHES = 4
_TYPES = {int: Type("i32"), float: Type("fp32"), bool: Type("i1")}
_PROGRAMS = dict.fromkeys(values.OF_TENSORS, Programs.BY_SHAPE) | {Size.CORES: Programs.BY_CORES}
_GRID = "[grid]"


def _given(kernel: Function, call: ast.Call, program: Program, path: Variables) -> Variables:
    parameters = [parameter.arg for parameter in parameters_of(kernel.definition)]
    positional: list[object] = []
    keywords = program.keywords(call, path)
    is_whole = not keywords.rest
    for argument in call.args:
        if (items := program.items([argument], path)) is None:
            is_whole = False
            break
        positional += items
    unread: Variables = {} if is_whole else dict.fromkeys(parameters, UNKNOWN)
    given = unread | dict(zip(parameters, positional, strict=False)) | keywords.items
    return {name: names.as_named(value, name) for name, value in given.items()}


def _heuristics(kernel: Function) -> Iterator[tuple[str, ast.expr]]:
    for call in (d for d in kernel.definition.decorator_list if isinstance(d, ast.Call)):
        table = next(iter([*call.args, *(keyword.value for keyword in call.keywords)]), None)
        if ast.unparse(call.func).endswith("heuristics") and isinstance(table, ast.Dict):
            for key, rule in zip(table.keys, table.values, strict=True):
                if isinstance(key, ast.Constant):
                    yield str(key.value), rule


def _arguments(kernel: Function, call: ast.Call, program: Program, path: Variables) -> Variables:
    """With the values of the kernel's heuristics, and the grid."""
    given, own = _given(kernel, call, program, path), program_of(scope_of(kernel))
    for name, rule in _heuristics(kernel):
        is_read = isinstance(rule, ast.Lambda)
        given[name] = own.result(rule, [Table(dict(given))], {}) if is_read else UNKNOWN  # type: ignore[arg-type]
    assert isinstance(call.func, ast.Subscript)
    grid = program.value(call.func.slice, path)
    if isinstance(grid, Callee):
        # What the launch leaves out is a default or a configuration's.
        grid = program.result(grid, [Table(given, Number(size=Size.FIXED))], path)
    return given | {_GRID: grid}


def _grid(value: object) -> Grid:
    axes = value if isinstance(value, tuple) and value else (UNKNOWN,)
    return tuple(
        axis if type(axis) is int else _PROGRAMS.get(values.as_number(axis).size, Programs.UNKNOWN)
        for axis in axes
    )


def _launch(arguments: Variables) -> Launch:
    known: Stated = {}
    unvalued: dict[str, Type | None] = {}
    for name, value in arguments.items():
        if name == _GRID:
            continue
        if isinstance(value, Tensor) and value.dtype:
            known[name] = Type(f"*{value.dtype}")
        elif isinstance(value, int | float | str | TritonName | None):
            known[name] = value
        else:
            kind = values.as_number(value).kind
            unvalued[name] = _TYPES[kind] if kind else None
    return Launch(known, _grid(arguments[_GRID]), unvalued=unvalued)


def distinct(launches: Iterable[Launch]) -> list[Launch]:
    """By their text, since 5 equals 5.0."""
    return list({repr(launch): launch for launch in launches}.values())


def _text(expression: ast.expr, scope: FileScope) -> str:
    """With what a local name is set to."""
    text = ast.unparse(expression)
    for function in callers.around(expression, scope.document)[-1:]:
        if value := assigned_value(text, function):
            return f"{text} = {ast.unparse(value)}"
    return text


def read_call(kernel: Function, call: ast.Call, scope: FileScope) -> LaunchCall:
    """`scope` is that of the file which the call is in."""
    program = program_of(scope)
    cases = [_arguments(kernel, call, program, path) for path in program.paths_to(call)]
    launches = distinct(map(_launch, cases))
    if len(launches) > _MAX_LAUNCHES:
        launches = [_launch(values.merged(cases))]
    untyped = {name for launch in launches for name, kind in launch.unvalued.items() if not kind}
    by_batch = {
        name: _text(expression, scope)
        for name, expression in stated.bound(kernel, call).items()
        if any(values.as_number(case.get(name)).size is Size.BATCH for case in cases)
    }
    doubted = callers.doubted(kernel, call, untyped, scope.document)
    return LaunchCall(scope.document.path, call.lineno, launches, doubted, by_batch)


@functools.lru_cache(maxsize=64)
def _in_its_file(kernel: Function) -> list[LaunchCall]:
    return [read_call(kernel, call, scope_of(kernel)) for call in stated.launch_calls(kernel)]


def calls_of(kernel: Function, request: Request) -> list[LaunchCall]:
    return [*_in_its_file(kernel), *request.calls_elsewhere]


def recorded(kernel: Function, request: Request) -> list[Launch]:
    return request.recorded.get((kernel.document.path, kernel.definition.name), [])
