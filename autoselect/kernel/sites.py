"""Finds the sites of a jit function: expressions that are some op's variant."""

import ast
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace

from autoselect.catalogue.definition import Definition
from autoselect.formula.scope import JitSource, Scope, resolve
from autoselect.formula.tree import Node
from autoselect.kernel import patterns
from autoselect.kernel.document import Document, Span
from autoselect.kernel.patterns import Pattern
from autoselect.kernel.roundings import feeding_roundings
from autoselect.kernel.values import INTEGER, NUMBER, Values

# An operand is a stretch of the source, or text that names it at that point.
Operand = Span | str


@dataclass(frozen=True, eq=False)
class Site:
    """`written` is its own formula over its operands; `kinds` is what the source says of them.

    For `acc /= l`, the span is the statement and `prefix` is "acc = ".
    """

    document: Document
    syntax: ast.expr | ast.stmt
    op: Definition
    variant: str
    written: Node
    operands: list[Operand]
    kinds: list[str | None]
    needs_brackets: bool
    prefix: str = ""
    feeds_rounding: bool = False

    @property
    def span(self) -> Span:
        return self.document.span(self.syntax)

    @property
    def location(self) -> str:
        return f"{self.document.path}:{self.syntax.lineno}"

    @property
    def text(self) -> str:
        return ast.unparse(self.syntax)


@dataclass(frozen=True, eq=False)
class Function:
    """A jit function, as syntax within its file."""

    document: Document
    definition: ast.FunctionDef
    scope: Scope
    #: Its calls of other jit functions.
    calls: dict[ast.Call, "Function"] = field(default_factory=dict)


def _assigned(statements: Sequence[ast.AST]) -> set[str]:
    names = (n for statement in statements for n in ast.walk(statement) if isinstance(n, ast.Name))
    return {name.id for name in names if isinstance(name.ctx, ast.Store)}


class _Finder:
    def __init__(self, function: Function, known: Sequence[Pattern]) -> None:
        self.document, self.known = function.document, known
        self.values = Values(function.scope)
        self.sites: list[Site] = []
        self._forget(_assigned(function.definition.body))
        for parameter in (*function.definition.args.args, *function.definition.args.kwonlyargs):
            is_constant = "constexpr" in ast.unparse(parameter)
            self.values.variables[parameter.arg] = self.values.leaf(NUMBER if is_constant else None)
        self._block(function.definition.body)

    def _forget(self, names: set[str]) -> None:
        """After a branch or round a loop, a variable holds something else of the same type."""
        variables = self.values.variables
        for name in names:
            kind = self.values.kind(variables.get(name))
            variables[name] = self.values.leaf(None if kind == NUMBER else kind)

    def _block(self, statements: Sequence[ast.stmt]) -> None:
        for statement in statements:
            if isinstance(statement, ast.If | ast.For | ast.While | ast.With):
                self._compound(statement)
            elif isinstance(
                statement, ast.Assign | ast.AnnAssign | ast.AugAssign | ast.Expr | ast.Return
            ):
                self._simple(statement)

    def _compound(self, statement: ast.If | ast.For | ast.While | ast.With) -> None:
        changed, variables = _assigned([statement]), self.values.variables
        if isinstance(statement, ast.For | ast.While):
            self._forget(changed)
        if isinstance(statement, ast.For):
            variables.update(
                {name: self.values.leaf(INTEGER) for name in _assigned([statement.target])}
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
            self._search(expression, statement)
        targets = getattr(statement, "targets", [getattr(statement, "target", ast.Pass())])
        self._forget(_assigned([target for target in targets if not isinstance(target, ast.Name)]))
        self.values.variables.update({t.id: value for t in targets if isinstance(t, ast.Name)})

    def _search(self, expression: ast.AST, parent: ast.AST) -> None:
        inner = (
            self._site(expression, parent) if isinstance(expression, ast.BinOp | ast.Call) else None
        )
        for child in ast.iter_child_nodes(expression) if inner is None else inner:
            self._search(child, expression)

    def _site(self, expression: ast.BinOp | ast.Call, parent: ast.AST) -> list[ast.expr] | None:
        """Records a site, and returns the operands that are written inside it."""
        node = self.values.of.get(expression)
        # A helper's own body is searched separately.
        calls_helper = isinstance(expression, ast.Call) and isinstance(
            self.values.of.get(expression.func), JitSource
        )
        if not isinstance(node, Node) or calls_helper:
            return None
        for pattern in self.known:
            nodes = patterns.match(pattern, node)
            operands = [found for n in nodes or [] if (found := self._spelling(n, expression))]
            if nodes is None or len(operands) != len(nodes) or len(set(nodes)) != len(nodes):
                continue
            kinds = [self.values.kind(operand) for operand in nodes]
            if set(kinds) <= {NUMBER, INTEGER}:
                return None
            is_statement = isinstance(parent, ast.AugAssign)
            self.sites.append(
                Site(
                    self.document,
                    parent if isinstance(parent, ast.AugAssign) else expression,
                    *(pattern.op, pattern.variant, patterns.as_written(node, nodes)),
                    [o if isinstance(o, str) else self.document.span(o) for o in operands],
                    kinds,
                    needs_brackets=not isinstance(parent, ast.stmt | ast.keyword | ast.Tuple),
                    prefix=f"{ast.unparse(parent.target)} = " if is_statement else "",  # type: ignore[attr-defined]
                )
            )
            return [operand for operand in operands if not isinstance(operand, str)]
        return None

    def _spelling(self, node: Node, within: ast.expr) -> ast.expr | str | None:
        for inner in ast.walk(within):
            if isinstance(inner, ast.expr) and self.values.of.get(inner) is node:
                return inner
        if node.op == "const":
            return repr(node.value) if abs(node.value) < float("inf") else f'float("{node.value}")'
        if node.op == "index" and (base := self._spelling(node.args[0], within)):
            text = base if isinstance(base, str) else ast.unparse(base)
            return f"{text if text.isidentifier() else f'({text})'}[{node.value}]"
        return next((name for name, value in self.values.variables.items() if value is node), None)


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
    local = _assigned(function.definition.body) | {a.arg for a in function.definition.args.args}
    for call in ast.walk(function.definition):
        if isinstance(call, ast.Call) and getattr(call.func, "id", None) not in local:
            helper = resolve(call.func, function.scope)
            if isinstance(helper, JitSource):
                yield call, helper


def _rounded(functions: Sequence[Function], integer_parameters: Collection[str]) -> set[ast.AST]:
    """Followed into helpers whose results are rounded, and out of those that round an argument."""
    feeding: set[ast.AST] = set()
    while True:
        size = len(feeding)
        for function in functions:
            own = [node for node in ast.walk(function.definition) if node in feeding]
            integers = integer_parameters if function is functions[0] else ()
            feeding |= feeding_roundings(function.definition, function.scope, integers, own)
            for call, helper in function.calls.items():
                inside = list(ast.walk(helper.definition))
                if call in feeding:
                    feeding.update(node for node in inside if isinstance(node, ast.Return))
                names = {
                    node.id for node in inside if isinstance(node, ast.Name) and node in feeding
                }
                given = dict(
                    zip((a.arg for a in helper.definition.args.args), call.args, strict=False)
                )
                given |= {str(keyword.arg): keyword.value for keyword in call.keywords}
                feeding.update(argument for name, argument in given.items() if name in names)
        if len(feeding) == size:
            return feeding


def find_sites(
    functions: Sequence[Function],
    integer_parameters: Collection[str] = (),
) -> list[Site]:
    """`integer_parameters` belong to the first function."""
    known, rounded = patterns.all_patterns(), _rounded(functions, integer_parameters)
    found = [site for function in functions for site in _Finder(function, known).sites]
    return [replace(site, feeds_rounding=site.syntax in rounded) for site in found]
