"""What is said of a kernel's arguments: by `--arg`, by its signature, and by its decorators."""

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
from autoselect.kernel.functions import Function, parameters_of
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
_IN_A_COMMENT = re.compile(r"(?i)\b((u?int|b?float|[iu]|fp|bf)(8|16|32|64)|bool)\b")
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


def type_named(spelled: str, is_pointer: bool = False) -> Type | None:
    name = re.sub(r"^(\w+\.)+", "", spelled).lower()
    short = _SHORT.get(name, name)
    return Type(f"*{short}" if is_pointer else short) if short in _SHORT.values() else None


def from_flags(flags: Iterable[str]) -> Stated:
    stated: Stated = {}
    for flag in flags:
        name, _, text = map(str.strip, flag.partition("="))
        value: object = type_named(text.lstrip("*"), text.startswith("*")) or UNKNOWN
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


def _value(expression: ast.expr, kernel: Function) -> object:
    value = constant(expression, scope_of(kernel))
    return value if isinstance(value, int | float | str | TritonName) else UNKNOWN


def _known(pairs: Iterable[tuple[object, object]]) -> Stated:
    return {name: value for name, value in pairs if isinstance(name, str) and value is not UNKNOWN}


@functools.lru_cache(maxsize=64)
def calls_in(document: Document) -> list[ast.Call]:
    return [node for node in ast.walk(document.module) if isinstance(node, ast.Call)]


def launch_calls(kernel: Function) -> Iterator[ast.Call]:
    """Each `kernel[grid](...)` in its own file."""
    for call in calls_in(kernel.document):
        if isinstance(call.func, ast.Subscript):  # noqa: SIM102
            if getattr(call.func.value, "id", None) == kernel.definition.name:
                yield call


def bound(kernel: Function, call: ast.Call) -> dict[str, ast.expr]:
    """The arguments of a launch whose names can be told."""
    names = [parameter.arg for parameter in parameters_of(kernel.definition)]
    is_spread = any(isinstance(argument, ast.Starred) for argument in call.args)
    given = {} if is_spread else dict(zip(names, call.args, strict=False))
    return given | {keyword.arg: keyword.value for keyword in call.keywords if keyword.arg}


def _distinct(cases: Iterable[Stated]) -> list[Stated]:
    """By their text, since 5 equals 5.0."""
    return list({repr(sorted(stated.items())): stated for stated in cases}.values())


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
        loop.target.id: [_value(item, kernel) for item in loop.iter.elts]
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
            options = choices.get(getattr(value, "id", ""), [_value(value, kernel)])
            name = getattr(key, "value", None)
            partial = [
                so_far | _known([(name, option)]) for so_far in partial for option in options
            ]
            del partial[limit:]
        found += partial
    return _distinct(found)[:limit]


def from_defaults(kernel: Function) -> Stated:
    definition = kernel.definition
    parameters = [*definition.args.posonlyargs, *definition.args.args]
    pairs = zip(reversed(parameters), reversed(definition.args.defaults), strict=False)
    return _known((parameter.arg, _value(value, kernel)) for parameter, value in pairs)


def from_annotations(kernel: Function) -> Stated:
    stated: Stated = {}
    for parameter in parameters_of(kernel.definition):
        spelled = ast.unparse(parameter.annotation or ast.Name("")).strip("'\"")
        pointee = re.fullmatch(r".*pointer_type\((.*)\)|\*(.*)", spelled)
        if found := type_named(pointee[1] or pointee[2] if pointee else spelled, bool(pointee)):
            stated[parameter.arg] = found
    return stated


def from_comments(kernel: Function) -> dict[str, Type]:
    """As in `positions,  # [tokens], int64`. Nothing checks a comment, so these are guesses."""
    parameters, found = parameters_of(kernel.definition), {}
    lines = [parameter.lineno for parameter in parameters]
    for parameter in parameters:
        named = _IN_A_COMMENT.search(kernel.document.comments.get(parameter.lineno, ""))
        if named and lines.count(parameter.lineno) == 1 and (dtype := type_named(named[0])):
            found[parameter.arg] = dtype
    return found


def unspecialised(kernel: Function) -> set[str]:
    """The parameters that `do_not_specialize` lists, by name or by position."""
    names = [parameter.arg for parameter in parameters_of(kernel.definition)]
    keywords = (k for d in kernel.definition.decorator_list for k in getattr(d, "keywords", ()))
    lists = (keyword.value for keyword in keywords if keyword.arg == "do_not_specialize")
    nodes = (node for each in lists for node in _expanded(each, kernel))
    listed = {node.value for node in nodes if isinstance(node, ast.Constant)}
    return {name for place, name in enumerate(names) if listed & {name, place}}
