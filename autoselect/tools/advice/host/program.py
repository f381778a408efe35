"""One file's host code: its globals, its classes, and the paths that reach each of its calls."""

import ast
import functools
from collections import Counter
from collections.abc import Sequence

from autoselect.formula.scope import UNKNOWN, TritonName, resolve
from autoselect.kernel.functions import parameters_of
from autoselect.tools.advice.aliases import Module
from autoselect.tools.advice.files import FileScope, constant
from autoselect.tools.advice.host import flow, names, values
from autoselect.tools.advice.host.expressions import Callee, Evaluator
from autoselect.tools.advice.host.flow import Flow
from autoselect.tools.advice.host.values import Dotted, Number, Size, Table, Tensor, Variables
from autoselect.tools.advice.stated import Type

_KINDS = {"int": int, "float": float, "bool": bool}
_MAX_DEPTH = 2
# A call of a longer function is not followed.
_MAX_LINES = 40


def _arguments_of(node: ast.AST) -> list[str]:
    arguments = getattr(node, "args", None)
    inner = ast.walk(arguments) if isinstance(arguments, ast.arguments) else ()
    return [each.arg for each in inner if isinstance(each, ast.arg)]


def _locals(node: ast.AST) -> set[str]:
    body = getattr(node, "body", [])
    parts = body if isinstance(body, list) else [body]
    return {*_arguments_of(node), *(name for part in parts for name in flow.changed_in(part))}


def _parameters(function: ast.FunctionDef) -> Variables:
    arguments = function.args
    defaults = dict(zip(arguments.args[::-1], arguments.defaults[::-1], strict=False))
    optional = defaults | dict(zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True))
    found: Variables = {}
    for parameter in parameters_of(function):
        name, kind = parameter.arg, _KINDS.get(getattr(parameter.annotation, "id", ""))
        if getattr(optional.get(parameter), "value", 0) is None:
            kind = None
        if names.counts_cores(name):
            found[name] = Number(kind, Size.CORES)
        elif kind:
            found[name] = Number(kind, Size.GIVEN)
        else:
            found[name] = Tensor(leading=names.leading_size(name, function.name), is_certain=False)
    return found


class Program(Evaluator):
    def __init__(self, scope: FileScope) -> None:
        self._scope, self._module = scope, scope.document.module
        nodes = list(ast.walk(self._module))
        self._parents = {child: node for node in nodes for child in ast.iter_child_nodes(node)}
        stored = (n for n in nodes if isinstance(n, ast.Attribute) and type(n.ctx) is not ast.Load)
        self._stores: dict[str, list[ast.Attribute]] = {}
        for node in stored:
            self._stores.setdefault(node.attr, []).append(node)
        #: Those that are replaced by `.data =`, or that `setattr` may name.
        self._replaced = {
            getattr(node.value, "attr", None) for node in self._stores.get("data", [])
        }
        setters = (n for n in nodes if isinstance(n, ast.Call) and n.args[1:])
        named = (call.args[1] for call in setters if ast.unparse(call.func) == "setattr")
        self._replaced |= {getattr(name, "value", None) for name in named}
        self._counts = Counter(name for name, _ in flow.bindings(self._module))
        self._counts.update(name for n in nodes if isinstance(n, ast.Global) for name in n.names)
        self._flows: dict[ast.AST, Flow | None] = {}
        self._globals: Variables = {}
        self._results: dict[tuple[Callee, str], object] = {}
        self._depth = 0

    def _around(self, node: ast.AST) -> list[ast.AST]:
        """The innermost first."""
        found = []
        while node in self._parents:
            found.append(node := self._parents[node])
        return found

    def _flow(self, scope: ast.AST) -> Flow | None:
        """None while it is being worked out."""
        if scope not in self._flows:
            self._flows[scope], start = None, [Variables()]
            if isinstance(scope, ast.FunctionDef):
                own = _parameters(scope)
                start = [flow.forgetting(p, _locals(scope)) | own for p in self._closure(scope)]
            self._flows[scope] = Flow(scope, start, self)
        return self._flows[scope]

    def _closure(self, node: ast.AST) -> list[Variables]:
        """What a function sees of those around it. It may be called at any later time."""
        around = self._around(node)
        outer = next((n for n in around if isinstance(n, ast.FunctionDef)), None)
        if outer is None:
            return [{}]
        last = min(getattr(n, "lineno", 0) for n in (node, *around[: around.index(outer)]))
        later = {name for part in outer.body for name, at in flow.bindings(part) if at >= last}
        return [flow.forgetting(path, later) for path in self.paths_to(node)]

    def paths_to(self, node: ast.AST) -> list[Variables]:
        """The variables along each path that reaches it. There is at least one."""
        around = [node, *self._around(node)]
        if function := next((n for n in around[1:] if isinstance(n, ast.Lambda)), None):
            return [flow.forgetting(path, _locals(function)) for path in self._closure(function)]
        scopes = [n for n in around[1:] if isinstance(n, flow.SCOPES)]
        statement = next(n for n in around if isinstance(n, ast.stmt))
        scope = scopes[0] if scopes else self._module
        found = self._flow(scope) if isinstance(scope, ast.FunctionDef | ast.Module) else None
        unknown: Variables = {name: UNKNOWN for each in scopes for name in _locals(each)}
        return (found.before.get(statement) if found else None) or [unknown]

    def outer(self, name: str) -> object:
        if name not in self._globals:
            self._globals[name] = UNKNOWN  # For a name that is defined by itself.
            self._globals[name] = self._global(name)
        return self._globals[name]

    def _global(self, name: str) -> object:
        for statement in self._module.body if self._counts[name] == 1 else ():
            match statement:
                case ast.FunctionDef(name=own, decorator_list=[]) if own == name:
                    return statement
                case ast.Assign([ast.Name(own)], source) | ast.AnnAssign(ast.Name(own), _, source):
                    value = self.value(source, {}) if own == name and source else UNKNOWN
                    if isinstance(value, Table) and name not in flow.only_read(self._module):
                        return UNKNOWN
                    if isinstance(value, Type | Tensor | Table | tuple | Number | int | float):
                        return value
        meaning = self._scope.lookup(name)
        if isinstance(meaning, int | float | str | TritonName | None):
            return meaning
        if names.counts_cores(name):
            return Number(int, Size.CORES)
        is_a_function = callable(meaning) or name in ("cdiv", "next_power_of_2")
        return Dotted(name) if name in ("torch", "math") or is_a_function else UNKNOWN

    def value(self, node: ast.expr | None, variables: Variables) -> object:
        """The file's scope also knows the constants of other files, and of `math`."""
        found = super().value(node, variables)
        if found is UNKNOWN and isinstance(node, ast.Attribute | ast.Call):
            called = node.func if isinstance(node, ast.Call) else node
            words = {n.id for n in ast.walk(node) if isinstance(n, ast.Name)}
            if isinstance(called, ast.Attribute) and words.isdisjoint(variables):
                owner = resolve(called.value, self._scope)
                is_read = isinstance(owner, Module) and called is node
                if is_read or getattr(called.value, "id", "") == "math":
                    plain = constant(node, self._scope)
                    return plain if isinstance(plain, int | float | str) else UNKNOWN
        return found

    def of_self(self, node: ast.Attribute) -> object:
        """One that a method of its class always sets, and nothing else in the file does."""
        owner = next((n for n in self._around(node) if isinstance(n, ast.ClassDef)), None)
        stores = self._stores.get(node.attr, [])
        if owner is None or len(stores) != 1 or node.attr in {*_locals(owner), *self._replaced}:
            return UNKNOWN
        match stores[0].value, self._around(stores[0]):
            case ast.Name("self"), [
                ast.Assign(value=source) | ast.AnnAssign(value=source) as statement,
                ast.FunctionDef(),
                parent,
                *_,
            ] if parent is owner:
                found = values.joined(self.value(source, p) for p in self.paths_to(statement))
                # None waits to be set from outside, and a dict or a function may see changes.
                return UNKNOWN if isinstance(found, Table | Callee | None) else found
        return UNKNOWN

    def result(self, callee: Callee, given: Sequence[object], variables: Variables) -> object:
        """An inner function sees its caller's variables, so it is followed only from there."""
        is_global = self._parents.get(callee) is self._module or not any(
            isinstance(n, ast.FunctionDef | ast.Lambda) for n in self._around(callee)
        )
        own = [parameter.arg for parameter in (*callee.args.posonlyargs, *callee.args.args)]
        lines = (callee.end_lineno or 0) - callee.lineno
        yields = any(isinstance(n, ast.Yield | ast.YieldFrom) for n in ast.walk(callee))
        if self._depth >= (_MAX_DEPTH if is_global else 1) or lines > _MAX_LINES or yields:
            return UNKNOWN
        start = flow.forgetting({} if is_global else variables, _locals(callee))
        start |= dict(zip(own, given, strict=False))
        if (key := (callee, repr(start))) not in self._results:
            self._depth += 1
            try:
                if isinstance(callee, ast.Lambda):
                    found = self.value(callee.body, start)
                else:
                    found = values.joined(Flow(callee, [start], self).returned)
            finally:
                self._depth -= 1
            parts = found if isinstance(found, tuple) else (found,)
            self._results[key] = UNKNOWN if any(isinstance(p, Callee) for p in parts) else found
        return self._results[key]


@functools.lru_cache(maxsize=64)
def program_of(scope: FileScope) -> Program:
    return Program(scope)
