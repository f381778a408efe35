"""A jit function as syntax: its names, its helpers, and a walk through its statements."""

import ast
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from autoselect.core.dtypes import NUMBER
from autoselect.formula.scope import JitSource, Scope, resolve
from autoselect.kernel.document import Document
from autoselect.kernel.values import INTEGER, Values

SIMPLE_STATEMENTS = (ast.Assign, ast.AnnAssign, ast.AugAssign, ast.Expr, ast.Return)


@dataclass(frozen=True, eq=False)
class Function:
    """A jit function, as syntax within its file."""

    document: Document
    definition: ast.FunctionDef
    scope: Scope
    #: Its calls of other jit functions.
    calls: dict[ast.Call, "Function"] = field(default_factory=dict)


def assigned(statements: Sequence[ast.AST]) -> set[str]:
    names = (n for statement in statements for n in ast.walk(statement) if isinstance(n, ast.Name))
    return {name.id for name in names if isinstance(name.ctx, ast.Store)}


def parameters_of(definition: ast.FunctionDef) -> list[ast.arg]:
    return [*definition.args.posonlyargs, *definition.args.args, *definition.args.kwonlyargs]


def assigned_value(name: str, definition: ast.FunctionDef) -> ast.expr | None:
    """What a local variable is set to, if only one plain statement ever sets it."""
    nodes = list(ast.walk(definition))
    stores = [n for n in nodes if isinstance(n, ast.Name) and n.id == name]
    stores = [n for n in stores if isinstance(n.ctx, ast.Store)]
    if len(stores) != 1 or name in (parameter.arg for parameter in parameters_of(definition)):
        return None
    for node in nodes:
        if isinstance(node, ast.Assign) and stores[0] in node.targets:
            return node.value
        if isinstance(node, ast.AnnAssign) and stores[0] is node.target:
            return node.value
    return None


def reachable(kernel: Function) -> list[Function]:
    """The kernel, then its helpers, each before those it calls."""
    ordered: list[Function] = []

    def visit(function: Function, path: tuple[Function, ...]) -> None:
        if function not in ordered and function not in path:
            for helper in function.calls.values():
                visit(helper, (*path, function))
            ordered.append(function)

    visit(kernel, ())
    return ordered[::-1]


def helper_calls(function: Function) -> Iterator[tuple[ast.Call, JitSource]]:
    local = assigned(function.definition.body) | {a.arg for a in function.definition.args.args}
    for call in ast.walk(function.definition):
        if isinstance(call, ast.Call) and getattr(call.func, "id", None) not in local:
            helper = resolve(call.func, function.scope)
            if isinstance(helper, JitSource):
                yield call, helper


class Walker:
    """Goes through a function's statements in order, with each variable as a formula."""

    def __init__(self, function: Function, values: Values) -> None:
        self.function, self.document, self.values = function, function.document, values
        #: The compound statements around the present one.
        self.around: list[ast.stmt] = []

    def visit(self, expression: ast.expr, statement: ast.stmt) -> None:
        """Called once a statement's expression is in `values.of`, unless the line is kept."""
        raise NotImplementedError

    def walk(self) -> None:
        definition = self.function.definition
        self._forget(assigned(definition.body))
        for parameter in parameters_of(definition):
            is_constant = "constexpr" in ast.unparse(parameter)
            self.values.variables[parameter.arg] = self.values.leaf(NUMBER if is_constant else None)
        self._block(definition.body)

    def _forget(self, names: set[str]) -> None:
        """After a branch or round a loop, a variable holds something else of the same type."""
        variables = self.values.variables
        for name in names:
            kind = self.values.kind(variables.get(name))
            variables[name] = self.values.leaf(None if kind == NUMBER else kind)

    def _block(self, statements: Sequence[ast.stmt]) -> None:
        for statement in statements:
            if isinstance(statement, ast.If | ast.For | ast.While | ast.With):
                self.around.append(statement)
                self._compound(statement)
                self.around.pop()
            elif isinstance(statement, SIMPLE_STATEMENTS):
                self._simple(statement)

    def _compound(self, statement: ast.If | ast.For | ast.While | ast.With) -> None:
        changed, variables = assigned([statement]), self.values.variables
        if isinstance(statement, ast.For | ast.While):
            self._forget(changed)
        if isinstance(statement, ast.For):
            variables.update(
                {name: self.values.leaf(INTEGER) for name in assigned([statement.target])}
            )
        before, kinds = dict(variables), []
        for branch in (statement.body, getattr(statement, "orelse", [])):
            variables.update(before)
            self._block(branch)
            kinds.append({name: self.values.kind(variables[name]) for name in changed})
        for name in changed:
            agreed = kinds[0][name] if kinds[0][name] == kinds[1][name] != NUMBER else None
            variables[name] = self.values.leaf(agreed)

    def _simple(
        self, statement: ast.Assign | ast.AnnAssign | ast.AugAssign | ast.Expr | ast.Return
    ) -> None:
        expression = statement.value
        if expression is None:
            return
        if isinstance(statement, ast.AugAssign):
            expression = ast.copy_location(
                ast.BinOp(statement.target, statement.op, expression), statement
            )
        value = self.values.evaluate(expression)
        if self.document.is_kept(statement):
            value = self.values.leaf(self.values.kind(value))
        else:
            self.visit(expression, statement)
        for target in getattr(statement, "targets", [getattr(statement, "target", ast.Pass())]):
            self._assign(target, value)

    def _assign(self, target: ast.AST, value: object) -> None:
        match target, value:
            case ast.Name(id=name), _:
                self.values.variables[name] = value
            case ast.Tuple(elts=names), tuple(values) if len(names) == len(values):
                for pair in zip(names, values, strict=True):
                    self._assign(*pair)
            case _:
                self._forget(assigned([target]))
