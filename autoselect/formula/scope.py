"""What the names inside a jit function stand for."""

from __future__ import annotations

import ast
import builtins
import contextlib
import functools
import inspect
import re
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Protocol

from autoselect.core.triton_internals import is_jit, source_text

KEEP_COMMENT = re.compile(r"#.*\bautoselect:\s*keep\b", re.IGNORECASE)


@dataclass(frozen=True)
class TritonName:
    """Something of Triton's own, by dotted path. The interpreter swaps the objects themselves."""

    path: str

    @property
    def leaf(self) -> str:
        return self.path.rpartition(".")[2]

    @property
    def in_library(self) -> bool:
        return "libdevice" in self.path


class Unknown:
    """The meaning of a name that cannot be resolved."""


UNKNOWN = Unknown()


class Scope(Protocol):
    def lookup(self, name: str) -> object: ...


@dataclass(frozen=True, eq=False)
class JitSource:
    """A jit function as syntax, with the scope that its free names resolve in."""

    definition: ast.FunctionDef
    scope: Scope
    has_kept_line: bool = False

    def is_named(self, module: str, name: str) -> bool:
        return (self.scope.lookup("__name__"), self.definition.name) == (module, name)

    @property
    def parameters(self) -> list[str]:
        return [parameter.arg for parameter in self.definition.args.args]


@functools.lru_cache(maxsize=4096)
def _parse(text: str) -> ast.FunctionDef:
    definition = ast.parse(text).body[0]
    assert isinstance(definition, ast.FunctionDef)
    return definition


def visible_names(function: Any) -> dict[str, Any]:
    names = dict(function.__globals__)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The enclosing function has not assigned it yet.
            names[name] = cell.cell_contents
    return names


class LiveScope:
    """The globals and closure of a function that has been imported."""

    def __init__(self, jit: Any) -> None:
        self.jit = jit
        self.names = visible_names(jit.fn)

    def lookup(self, name: str) -> object:
        return meaning(self.names.get(name, getattr(builtins, name, UNKNOWN)))


def jit_source(jit: Any) -> JitSource:
    text = source_text(jit)
    return JitSource(_parse(text), LiveScope(jit), bool(KEEP_COMMENT.search(text)))


def _in_triton(module: object) -> bool:
    return str(module).partition(".")[0] == "triton"


def meaning(value: Any) -> object:
    if type(value).__name__ == "constexpr":
        return meaning(value.value)
    if isinstance(value, ModuleType):
        return TritonName(value.__name__) if _in_triton(value.__name__) else value
    function = value.fn if is_jit(value) else value
    if inspect.isfunction(function) and _in_triton(function.__module__):
        return TritonName(f"{function.__module__}.{function.__name__}")
    if type(value).__name__ == "dtype" and _in_triton(type(value).__module__):
        full = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
        return TritonName(f"triton.language.{full.get(value.name, value.name)}")
    if type(value).__name__ == "PROPAGATE_NAN":
        return TritonName(f"triton.language.PropagateNan.{value.name}")
    return jit_source(value) if is_jit(value) else value


def attribute(owner: object, name: str) -> object:
    if isinstance(owner, TritonName):
        return TritonName(f"{owner.path}.{name}")
    return UNKNOWN if owner is UNKNOWN else meaning(getattr(owner, name, UNKNOWN))


def resolve(expression: ast.expr, scope: Scope) -> object:
    """The meaning of a name or a dotted name; UNKNOWN for any other expression."""
    if isinstance(expression, ast.Name):
        return scope.lookup(expression.id)
    if isinstance(expression, ast.Attribute):
        return attribute(resolve(expression.value, scope), expression.attr)
    return UNKNOWN
