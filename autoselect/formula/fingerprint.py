"""Digests of source code, which change when a function or anything it uses changes."""

import ast
import functools
import inspect
import sys
from collections.abc import Iterable
from types import CodeType, ModuleType
from typing import Any

from autoselect.core.digest import digest
from autoselect.formula.scope import JitSource, TritonName, jit_source, resolve, visible_names


def _is_constant(value: object) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_constant, value))
    return value is None or isinstance(value, int | float | str | TritonName)


def _describe_jit(source: JitSource, seen: set[ast.AST]) -> list[object]:
    if source.definition in seen:
        return [source.definition.name]
    seen = seen | {source.definition}
    syntax = [source.definition.args, *source.definition.body]
    local = set(source.parameters) | {
        name.id
        for name in ast.walk(source.definition)
        if isinstance(name, ast.Name) and isinstance(name.ctx, ast.Store)
    }
    names = {
        ast.unparse(name): name
        for part in syntax
        for name in ast.walk(part)
        if isinstance(name, ast.Name | ast.Attribute)
    }
    parts: list[object] = [ast.unparse(part) for part in syntax]
    for spelling, name in names.items():
        if spelling.partition(".")[0] not in local:
            used = resolve(name, source.scope)
            if isinstance(used, JitSource):
                parts.append(digest(_describe_jit(used, seen)))
            elif _is_constant(used):
                parts.append([spelling, repr(used)])
    return parts


def jit_digest(jit: Any) -> str:
    """Covers the function, the jit helpers it calls and the constants they all read."""
    return digest(_describe_jit(jit_source(jit), set()))


def _describe_code(code: CodeType) -> list[object]:
    constants = [
        _describe_code(c) if isinstance(c, CodeType) else repr(c)
        for c in code.co_consts
        if not isinstance(c, frozenset)  # Its repr differs from one process to the next.
    ]
    return [code.co_code.hex(), code.co_names, constants, sys.version_info[:2]]


def _describe(value: Any, depth: int, whole: bool) -> object:
    def parts(values: Iterable[Any]) -> list[object]:
        return [_describe(part, depth - 1, whole) for part in values]

    if _is_constant(value):
        return repr(value)
    if whole and depth and isinstance(value, dict):
        return parts(part for item in value.items() for part in item)
    if whole and depth and isinstance(value, set | frozenset):
        return sorted(map(str, parts(value)))
    if whole and depth and isinstance(value, tuple | list):
        return parts(value)
    if isinstance(value, ModuleType) or depth == 0:
        return getattr(value, "__name__", None)
    if isinstance(value, functools.partial):
        return [list(value.keywords), parts([value.func, *value.args, *value.keywords.values()])]
    if inspect.isfunction(value) and not str(value.__module__).startswith("torch"):
        code, names = value.__code__, visible_names(value)
        used = [names[name] for name in (*code.co_names, *code.co_freevars) if name in names]
        defaults = [value.__defaults__, *([value.__kwdefaults__] if whole else [])]
        return [_describe_code(code), parts([*used, *defaults])]
    if hasattr(value, "__name__"):
        return value.__name__
    state = getattr(value, "__dict__", {})
    constants = {k: repr(v) for k, v in state.items() if _is_constant(v)}
    tables = parts(v for v in state.values() if whole and isinstance(v, dict))
    return [type(value).__name__, constants, *tables]


def callable_digest(function: object) -> str:
    """Covers a Python callable's code, and the constants, containers and functions it names."""
    return digest(_describe(function, depth=6, whole=True))


def callable_outline(function: object) -> str:
    """Looks into no dict or set. Stored decisions are found by it, so its recipe may not change."""
    return digest(_describe(function, depth=4, whole=False))
