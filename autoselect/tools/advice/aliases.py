"""What a global may stand for, when a condition or a search with `getattr` chooses it."""

import ast
from collections.abc import Callable
from typing import Protocol

from autoselect.formula.scope import UNKNOWN, TritonName, attribute
from autoselect.kernel.document import Document
from autoselect.kernel.functions import parameters_of


class _Scope(Protocol):
    document: Document

    def meanings(self, name: str) -> list[object]: ...


class Module:
    """An imported file, with its names as attributes."""

    def __init__(self, meanings: Callable[[str], list[object]]) -> None:
        self._autoselect_meanings = meanings

    def __getattr__(self, name: str) -> object:
        return agreed(members(self, name))


def members(owner: object, name: str) -> list[object]:
    return (
        owner._autoselect_meanings(name) if isinstance(owner, Module) else [attribute(owner, name)]
    )


def agreed(meanings: list[object]) -> object:
    """A name bound twice, as in `try` and `except`, means something only if both agree."""
    first, *others = meanings or [UNKNOWN]
    leaf = _leaf(first)
    agree = all(other == first or (leaf and _leaf(other) == leaf) for other in others)
    return first if agree else UNKNOWN


def _leaf(meaning: object) -> str | None:
    return meaning.leaf if isinstance(meaning, TritonName) else None


def _searched(call: ast.Call, scope: _Scope, plain: Callable[[ast.expr], object]) -> list[object]:
    """The results of each `getattr(owner, name)` in a function that is given the name."""
    found: list[object] = []
    for function in scope.document.functions:
        if function.name != getattr(call.func, "id", None):
            continue
        given = dict(zip((p.arg for p in parameters_of(function)), call.args, strict=False))
        for node in ast.walk(function):
            match node:
                case ast.Call(ast.Name("getattr"), [owner, ast.Name(name), *_]) if name in given:
                    found += choices(ast.Call(node.func, [owner, given[name]], []), scope, plain)
    return found


def choices(value: ast.expr, scope: _Scope, plain: Callable[[ast.expr], object]) -> list[object]:
    """`plain` gives the meaning of an expression that has only one."""

    def of(*parts: ast.expr) -> list[object]:
        return [meaning for part in parts for meaning in choices(part, scope, plain)]

    match value:
        case ast.Name(name) if meanings := scope.meanings(name):
            return meanings
        case ast.Attribute(owner, name):
            return [meaning for each in of(owner) for meaning in members(each, name)]
        case ast.Call(ast.Name("getattr"), [owner, ast.Constant(str(name)), *default]):
            return of(ast.Attribute(owner, name), *default)
        case ast.BoolOp(ast.Or(), parts):
            return of(*parts)
    if (meaning := plain(value)) is not UNKNOWN:
        return [meaning]
    if isinstance(value, ast.IfExp):
        return of(value.body, value.orelse)
    # The function may do anything else with the name, so what it finds is only a guess.
    return [UNKNOWN, *(_searched(value, scope, plain) if isinstance(value, ast.Call) else ())]
