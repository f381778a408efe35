"""What is said of a kernel's arguments: by `--arg`, by its launches, and by its decorators."""

import ast
import functools
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from autoselect.backends.targets import sm90
from autoselect.core.errors import InputError
from autoselect.formula.scope import UNKNOWN, TritonName
from autoselect.kernel.document import Document
from autoselect.kernel.functions import Function, assigned, assigned_value, parameters_of
from autoselect.tools.advice.files import constant, scope_of

_SHORT = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16", "float64": "fp64"}
_SHORT |= {f"{k}int{bits}": f"{k or 'i'}{bits}" for k in ("", "u") for bits in (8, 16, 32, 64)}
_SHORT |= {"int1": "i1", "float8e4nv": "fp8e4nv", "float8e5": "fp8e5"}
_SHORT |= {"float8e4b8": "fp8e4b8", "float8e5b16": "fp8e5b16"}
# torch's own names come last, since `Type.dtype` takes the first.
_SHORT |= {"float": "fp32", "half": "fp16", "double": "fp64", "bool": "i1"}
_SHORT |= {"long": "i64", "int": "i32", "short": "i16"}
_SHORT |= {"float8_e4m3fn": "fp8e4nv", "float8_e5m2": "fp8e5"}
_SHORT |= {"float8_e4m3fnuz": "fp8e4b8", "float8_e5m2fnuz": "fp8e5b16"}
# Another function's `dtype` need not be that of its result.
_MAKES_A_TENSOR = re.compile(r"torch\.\w+|.*\.(to|new_\w+)", re.DOTALL)
_MAX_CONFIGURATIONS = 16


@dataclass(frozen=True)
class Type:
    """As Triton writes it: `*fp16` is a pointer, and `i64` a number."""

    name: str

    def __str__(self) -> str:
        return self.name

    @property
    def is_pointer(self) -> bool:
        return self.name.startswith("*")

    @property
    def dtype(self) -> str:
        return next(full for full, short in _SHORT.items() if short == self.name.lstrip("*"))


# A Type, or a constant.
Stated = dict[str, object]


def _type(spelled: str, is_pointer: bool = False) -> Type | None:
    name = re.sub(r"^(\w+\.)+", "", spelled).lower()
    short = _SHORT.get(name, name)
    return Type(f"*{short}" if is_pointer else short) if short in _SHORT.values() else None


def from_flags(flags: Iterable[str]) -> Stated:
    stated: Stated = {}
    for flag in flags:
        name, _, text = map(str.strip, flag.partition("="))
        value: object = _type(text.lstrip("*"), text.startswith("*")) or UNKNOWN
        if re.fullmatch(r"(?i)true|false|none", text):
            text = text.capitalize()
        if value is UNKNOWN:
            with suppress(ValueError, SyntaxError, MemoryError, RecursionError):
                value = ast.literal_eval(text)
        if not name.isidentifier() or not isinstance(value, Type | int | float | str | None):
            raise InputError(
                f"--arg {flag[:60]}: write NAME=VALUE, with a value such as 128, True, None, "
                "a string in quotes, i64, or *fp16 for a pointer"
            )
        stated[name] = value
    return stated


def _value(expression: ast.expr, kernel: Function, inside: ast.FunctionDef | None) -> object:
    """A constant, or the Type of a tensor that is made with a plain dtype."""
    if isinstance(expression, ast.Name) and inside:
        expression = assigned_value(expression.id, inside) or expression
    if isinstance(expression, ast.Call) and _MAKES_A_TENSOR.fullmatch(ast.unparse(expression.func)):
        named = [keyword.value for keyword in expression.keywords if keyword.arg == "dtype"]
        named += expression.args if getattr(expression.func, "attr", "") == "to" else []
        for spelled in map(ast.unparse, named):
            if spelled.startswith("torch.") and (found := _type(spelled, is_pointer=True)):
                return found
    if inside:
        local = assigned(inside.body) | {getattr(n, "arg", "") for n in ast.walk(inside.args)}
        if any(isinstance(node, ast.Name) and node.id in local for node in ast.walk(expression)):
            return UNKNOWN
    value = constant(expression, scope_of(kernel))
    return value if isinstance(value, int | float | str | TritonName) else UNKNOWN


def _known(pairs: Iterable[tuple[object, object]]) -> Stated:
    return {name: value for name, value in pairs if isinstance(name, str) and value is not UNKNOWN}


@functools.lru_cache(maxsize=64)
def calls_in(document: Document) -> list[ast.Call]:
    return [node for node in ast.walk(document.module) if isinstance(node, ast.Call)]


def launch_calls(kernel: Function) -> Iterator[tuple[ast.Call, ast.FunctionDef | None]]:
    """Each `kernel[grid](...)` in its own file, with the innermost function around that."""
    document = kernel.document
    for call in calls_in(document):
        if isinstance(call.func, ast.Subscript):  # noqa: SIM102
            if getattr(call.func.value, "id", None) == kernel.definition.name:
                lines = ((f, range(f.lineno, (f.end_lineno or 0) + 1)) for f in document.functions)
                yield call, next(reversed([f for f, span in lines if call.lineno in span]), None)


def bound(kernel: Function, call: ast.Call) -> dict[str, ast.expr]:
    """The arguments of a launch whose names can be told."""
    names = [parameter.arg for parameter in parameters_of(kernel.definition)]
    is_spread = any(isinstance(argument, ast.Starred) for argument in call.args)
    given = {} if is_spread else dict(zip(names, call.args, strict=False))
    return given | {keyword.arg: keyword.value for keyword in call.keywords if keyword.arg}


def from_launch(kernel: Function, call: ast.Call, inside: ast.FunctionDef | None) -> Stated:
    return _known(
        (name, _value(each, kernel, inside)) for name, each in bound(kernel, call).items()
    )


def _distinct(cases: Iterable[Stated]) -> list[Stated]:
    """By their text, since 5 equals 5.0."""
    return list({repr(sorted(stated.items())): stated for stated in cases}.values())


def from_launches(kernel: Function) -> list[Stated]:
    return _distinct(from_launch(kernel, *launch) for launch in launch_calls(kernel))


def _expanded(node: ast.AST, kernel: Function) -> Iterator[ast.AST]:
    """With the module's list or function that a name stands for."""
    for inner in ast.walk(node):
        yield inner
        for statement in kernel.document.module.body if isinstance(inner, ast.Name) else ():
            targets = getattr(statement, "targets", [getattr(statement, "target", statement)])
            if any(inner.id == getattr(t, "id", getattr(t, "name", 0)) for t in targets):  # type: ignore[attr-defined]
                yield from ast.walk(statement)


def from_autotune(kernel: Function, limit: int = _MAX_CONFIGURATIONS) -> list[Stated]:
    """Each `Config({...})`, and for one in a comprehension, each choice from its plain lists."""
    nodes = [n for d in kernel.definition.decorator_list for n in _expanded(d, kernel)]
    choices = {
        loop.target.id: [_value(item, kernel, None) for item in loop.iter.elts]
        for loop in nodes
        if isinstance(loop, ast.comprehension) and isinstance(loop.target, ast.Name)
        if isinstance(loop.iter, ast.List | ast.Tuple) and loop.iter.elts
    }
    found: list[Stated] = []
    for call in (n for n in nodes if isinstance(n, ast.Call)):
        tables = [*call.args, *(keyword.value for keyword in call.keywords)]
        if not ast.unparse(call.func).endswith("Config") or not tables:
            continue
        keys, values = getattr(tables[0], "keys", []), getattr(tables[0], "values", [])
        keys = [*keys, *(ast.Constant(k.arg) for k in call.keywords if k.arg in sm90.OPTIONS)]
        values = [*values, *(k.value for k in call.keywords if k.arg in sm90.OPTIONS)]
        partial: list[Stated] = [{}]
        for key, value in zip(keys, values, strict=True):
            options = choices.get(getattr(value, "id", ""), [_value(value, kernel, None)])
            name = getattr(key, "value", None)
            partial = [
                so_far | _known([(name, option)]) for so_far in partial for option in options
            ]
            del partial[limit:]
        found += partial
    return _distinct(found)[:limit]


def from_signature(kernel: Function) -> Stated:
    definition = kernel.definition
    parameters = [*definition.args.posonlyargs, *definition.args.args]
    pairs = zip(reversed(parameters), reversed(definition.args.defaults), strict=False)
    stated = _known((parameter.arg, _value(value, kernel, None)) for parameter, value in pairs)
    return stated | from_annotations(kernel)


def from_annotations(kernel: Function) -> Stated:
    stated: Stated = {}
    for parameter in parameters_of(kernel.definition):
        spelled = ast.unparse(parameter.annotation or ast.Name("")).strip("'\"")
        pointee = re.fullmatch(r".*pointer_type\((.*)\)|\*(.*)", spelled)
        if found := _type(pointee[1] or pointee[2] if pointee else spelled, bool(pointee)):
            stated[parameter.arg] = found
    return stated
