"""Follows each path through a function's statements. Past a limit, only what all share is kept."""

import ast
import functools
import re
from collections.abc import Iterable, Iterator, Sequence

from autoselect.formula.scope import UNKNOWN
from autoselect.tools.advice.host import conditions, names, tensors, values
from autoselect.tools.advice.host.expressions import Evaluator
from autoselect.tools.advice.host.values import Axes, Number, Table, Variables

_MAX_PATHS = 16
_RESHAPES_IN_PLACE = re.compile(r"(t|transpose|swap\w+|as_strided|resize\w*|set|(un)?squeeze)_")
SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def _changed_by(node: ast.AST) -> Iterator[str]:
    match node:
        case ast.Name(name, ast.Store() | ast.Del()):
            yield name
        case ast.Attribute(ast.Name(name), "data", ast.Store()):
            yield name
        case ast.Attribute(ast.Name(name), word) if _RESHAPES_IN_PLACE.fullmatch(word):
            yield name
        case ast.alias(name, other):
            yield other or name.partition(".")[0]
        case _ if isinstance(own := getattr(node, "name", getattr(node, "rest", 0)), str):
            yield own  # A definition, a handler or a pattern.


def bindings(node: ast.AST) -> Iterator[tuple[str, int]]:
    """Each name that it may change, with the line. An inner function has its own."""
    yield from ((name, getattr(node, "lineno", 0)) for name in _changed_by(node))
    for child in () if isinstance(node, SCOPES) else ast.iter_child_nodes(node):
        yield from bindings(child)


@functools.lru_cache(maxsize=2**14)
def changed_in(node: ast.AST) -> frozenset[str]:
    return frozenset(name for name, _ in bindings(node))


def forgetting(variables: Variables, changed: Iterable[str]) -> Variables:
    """With the outcomes of the tests on them too."""
    unknown: Variables = dict.fromkeys(changed, UNKNOWN)
    return unknown | {
        key: value
        for key, value in variables.items()
        if unknown.keys().isdisjoint(re.findall(r"\w+", key) if key[0] == "?" else [key])
    }


def only_read(scope: ast.AST) -> set[str]:
    """The names that nothing can change a dict through: they are only indexed or spread."""
    nodes = list(ast.walk(scope))
    safe = {n.value for n in nodes if isinstance(n, ast.keyword) and not n.arg}
    safe |= {n.value for n in nodes if isinstance(n, ast.Subscript) and type(n.ctx) is ast.Load}
    for table in (n for n in nodes if isinstance(n, ast.Dict)):
        safe |= {value for key, value in zip(table.keys, table.values, strict=True) if not key}
    for one in (n for n in nodes if isinstance(n, ast.Assign | ast.AnnAssign)):
        targets = one.targets if isinstance(one, ast.Assign) else [one.target]
        safe |= {*targets} if len(targets) == 1 else set()
    mentions = [n for n in nodes if isinstance(n, ast.Name)]
    return {n.id for n in mentions} - {n.id for n in mentions if n not in safe}


def _limited(paths: Iterable[Variables]) -> list[Variables]:
    """Paths that differ only in the outcomes of tests become one."""
    alike: dict[str, list[Variables]] = {}
    for path in paths:
        own = sorted((name, repr(value)) for name, value in path.items() if name[0] != "?")
        alike.setdefault(repr(own), []).append(path)
    found = [values.merged(group) if group[1:] else group[0] for group in alike.values()]
    return found if len(found) <= _MAX_PATHS else [values.merged(found)]


def _choices(node: ast.AST) -> Iterator[ast.expr]:
    if isinstance(node, ast.IfExp):
        yield node.test
    if not isinstance(node, ast.Lambda | ast.comprehension):
        for child in ast.iter_child_nodes(node):
            yield from _choices(child)


class Flow:
    def __init__(self, scope: ast.AST, start: Sequence[Variables], evaluator: Evaluator) -> None:
        self._evaluator, self._only_read = evaluator, only_read(scope)
        shared = (n.names for n in ast.walk(scope) if isinstance(n, ast.Global | ast.Nonlocal))
        #: Any call may change these.
        self._shared = {name for each in shared for name in each}
        #: The paths that reach each simple statement or definition.
        self.before: dict[ast.AST, list[Variables]] = {}
        self.returned: list[object] = []
        paths = [forgetting(path, self._shared) for path in start]
        if self._block(getattr(scope, "body", []), paths):
            self.returned.append(None)

    def _block(self, statements: Sequence[ast.stmt], paths: list[Variables]) -> list[Variables]:
        for statement in statements:
            paths = _limited(self._statement(statement, paths)) if paths else []
        return paths

    def _where(self, test: ast.expr, outcome: bool, paths: list[Variables]) -> list[Variables]:
        paths = [forgetting(path, changed_in(test)) for path in paths]
        possible = (p for p in paths if self._evaluator.truth(test, p) in (outcome, None))
        return [conditions.assuming(test, outcome, path, self._evaluator) for path in possible]

    def _statement(self, statement: ast.stmt, paths: list[Variables]) -> list[Variables]:
        match statement:
            case ast.If(test, body, orelse):
                taken = self._block(body, self._where(test, True, paths))
                others = self._block(orelse, self._where(test, False, paths))
                # A tile that is chosen for one dtype must not meet another that is guessed.
                is_open = taken and others and conditions.is_on_a_dtype(test)
                return [values.merged(taken + others)] if is_open else taken + others
            case ast.Assert(test):
                return self._where(test, True, paths)
            case ast.With(items, body) if "suppress" not in ast.unparse(items[0]):
                changed = {name for item in items for name in changed_in(item)}
                return self._block(body, [forgetting(path, changed) for path in paths])
            case ast.FunctionDef(name=name):
                self.before[statement] = paths
                meaning = UNKNOWN if statement.decorator_list else statement
                return [self._set(name, meaning, path) for path in paths]
        if hasattr(statement, "body") or isinstance(statement, ast.Match):
            return self._irregular(statement, paths)
        return self._simple(statement, paths)

    def _irregular(self, statement: ast.stmt, paths: list[Variables]) -> list[Variables]:
        """A loop, a `try` or a `match`: each block may start after any part of the others."""
        stored = (n for n in ast.walk(statement) if type(getattr(n, "ctx", 0)) is ast.Store)
        words = {node.attr for node in stored if isinstance(node, ast.Attribute)}
        paths = _limited(self._stale(forgetting(p, changed_in(statement)), words) for p in paths)
        inside = paths
        match statement:
            case ast.ClassDef() | ast.AsyncFunctionDef():
                return paths
            case ast.For(target=ast.Name(name), iter=ast.Call(ast.Name("range"))):
                inside = [self._set(name, Number(int), path) for path in paths]
        parts = [*getattr(statement, "handlers", []), *getattr(statement, "cases", [])]
        self._block(getattr(statement, "body", []), inside)
        for block in ("orelse", "finalbody"):
            self._block(getattr(statement, block, []), paths)
        for part in parts:
            self._block(part.body, paths)
        return paths

    @staticmethod
    def _stale(path: Variables, attributes: set[str]) -> Variables:
        """Without the outcomes of the tests on these."""
        return {
            key: value
            for key, value in path.items()
            if key[0] != "?" or attributes.isdisjoint(re.findall(r"\w+", key))
        }

    def _simple(self, statement: ast.stmt, paths: list[Variables]) -> list[Variables]:
        value = getattr(statement, "value", None)
        paths = [forgetting(path, changed_in(value)) for path in paths] if value else paths
        for test in _choices(statement):
            split = self._where(test, True, paths) + self._where(test, False, paths)
            if len(split) <= _MAX_PATHS and not conditions.is_on_a_dtype(test):
                paths = split
        self.before[statement] = paths
        match statement:
            case ast.Return():
                self.returned += [self._evaluator.value(value, path) for path in paths]
                return []
            case ast.Raise() | ast.Break() | ast.Continue():
                return []
            case ast.Assign(targets, ast.expr() as source):
                return [self._assign(targets, source, path) for path in paths]
            case ast.AnnAssign(target, _, ast.expr() as source):
                return [self._assign([target], source, path) for path in paths]
            case ast.AugAssign(target, op, source):
                return [self._assign([target], ast.BinOp(target, op, source), p) for p in paths]
            case ast.Import() | ast.ImportFrom():  # The file's scope knows these.
                own = changed_in(statement)
                return [{k: v for k, v in path.items() if k not in own} for path in paths]
        return [forgetting(path, changed_in(statement)) for path in paths]

    def _assign(self, targets: Sequence[ast.expr], source: ast.expr, path: Variables) -> Variables:
        value = self._evaluator.value(source, path)
        match targets, source:
            case [ast.Tuple(parts)], _ if any(isinstance(part, ast.Starred) for part in parts):
                pass
            case [ast.Tuple(parts)], ast.Tuple(items):
                value = tuple(self._evaluator.items(items, path, len(parts)) or ())
            case [ast.Tuple(parts)], (
                ast.Attribute(ast.Name(name), "shape")
                | ast.Call(ast.Attribute(ast.Name(name), "size"), [], [])
            ) if name in path:
                tensor = tensors.with_rank(tensors.as_tensor(path[name]), len(parts))
                path, value = path | {name: tensor}, tensor.shape
        for target in targets:
            path = self._store(target, value, path)
        return path

    def _store(self, target: ast.expr, value: object, path: Variables) -> Variables:
        if isinstance(target, ast.Name):
            return self._set(target.id, value, path)
        if isinstance(target, ast.Tuple) and not any(type(t) is ast.Starred for t in target.elts):
            count = len(target.elts)
            items = value.unpacked(count) if isinstance(value, Axes) else value
            if isinstance(items, tuple) and len(items) == count:
                named = names.as_axes(items, list(map(ast.unparse, target.elts)))
                for part, item in zip(target.elts, named, strict=True):
                    path = self._store(part, item, path)
                return path
        return self._stale(
            forgetting(path, changed_in(target)), set(re.findall(r"\w+", ast.unparse(target)))
        )

    def _set(self, name: str, value: object, path: Variables) -> Variables:
        if name in self._shared or (isinstance(value, Table) and name not in self._only_read):
            value = UNKNOWN
        return forgetting(path, [name]) | {name: names.as_named(value, name)}
