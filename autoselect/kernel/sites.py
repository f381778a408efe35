"""Finds the sites of a jit function: expressions that are some op's variant."""

import ast
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from autoselect.catalogue.compounds import COMPOUNDS
from autoselect.catalogue.definition import Definition
from autoselect.core.dtypes import NUMBER
from autoselect.formula import primitives, tree
from autoselect.formula.scope import JitSource
from autoselect.formula.tree import Node
from autoselect.kernel import patterns, promises
from autoselect.kernel.document import Document, Span
from autoselect.kernel.functions import Function, Walker
from autoselect.kernel.patterns import Pattern
from autoselect.kernel.values import INTEGER, Values
from autoselect.precision.sites import is_exact
from autoselect.selection.recipe import Pick

# An operand is a stretch of the source, or text that names it at that point.
Operand = Span | str


@dataclass(frozen=True, eq=False, kw_only=True)
class Spot:
    """An expression that could be written another way.

    For `acc /= l`, the span is the statement and `prefix` is "acc = ".
    """

    document: Document
    syntax: ast.expr | ast.stmt
    operands: list[Operand]
    #: Whether it is a whole argument or a statement's whole value, and so needs no brackets.
    stands_alone: bool
    prefix: str
    promises: frozenset[str]

    @property
    def name(self) -> str:
        raise NotImplementedError

    @property
    def span(self) -> Span:
        return self.document.span(self.syntax)

    @property
    def text(self) -> str:
        return ast.unparse(self.syntax)

    @property
    def replaced(self) -> list[Span]:
        """The stretches of source whose work its other forms do."""
        return [self.span]

    def displaces(self, other: "Spot") -> bool:
        """Whether its other forms leave no place for the other's."""
        kept = [operand for operand in self.operands if not isinstance(operand, str)]
        is_inside = any(_is_within(other.span, span) for span in self.replaced)
        return is_inside and not any(_is_within(other.span, span) for span in kept)

    def excludes(self, other: "Spot") -> bool:
        """Whether a change to one would undo a change to the other."""
        return self.document is other.document and (self.displaces(other) or other.displaces(self))


def _is_within(inner: Span, outer: Span) -> bool:
    return outer[0] <= inner[0] and inner[1] <= outer[1]


def stands_alone(node: ast.AST, parent: ast.AST) -> bool:
    is_an_argument = isinstance(parent, ast.Call) and node in parent.args
    return is_an_argument or isinstance(parent, ast.stmt | ast.keyword | ast.Tuple)


@dataclass(frozen=True, eq=False, kw_only=True)
class Site(Spot):
    """`written` is its own formula over its operands; `kinds` is what the source says of them."""

    op: Definition
    variant: str
    written: Node
    kinds: list[str | None]

    @property
    def name(self) -> str:
        return self.op.name

    @property
    def is_quotient(self) -> bool:
        return self.op.primitive == "div"

    @property
    def is_choice(self) -> bool:
        """Whether it only passes on an operand. Its forms may differ in the sign of zero."""
        return self.written.op in primitives.PASSING_ON

    @property
    def identity(self) -> list[object]:
        return [self.text, self.op.source_digest, *sorted(self.promises)]

    def formula(self, pick: Pick, dtypes: Sequence[str]) -> Node:
        """Of a variant in its place, on operands of these dtypes."""
        return self.op.formula(pick, tree.arguments(dtypes))

    def is_exact(self, pick: Pick, dtypes: Sequence[str]) -> bool:
        return is_exact(self.written, dtypes, self.formula(pick, dtypes))


def _size(site: Site) -> int:
    return len(tree.walk(site.written))


class _Finder(Walker):
    def __init__(self, function: Function, known: Sequence[Pattern]) -> None:
        super().__init__(function, Values(function.scope))
        self.of_ops = [pattern for pattern in known if pattern.op not in COMPOUNDS]
        self.of_compounds = [pattern for pattern in known if pattern.op in COMPOUNDS]
        self.sites: list[Site] = []
        self.walk()

    def visit(self, expression: ast.expr, statement: ast.stmt) -> None:
        self._promises = promises.made_for(statement, self.document)
        self._search(expression, statement)

    def _search(self, expression: ast.AST, parent: ast.AST) -> None:
        inner: Iterable[ast.AST] = ast.iter_child_nodes(expression)
        if isinstance(expression, ast.BinOp | ast.Call):
            if found := self._site(expression, parent, self.of_ops):
                self.sites.append(found[0])
                inner = [operand for operand in found[1] if not isinstance(operand, str)]
            compound = self._site(expression, parent, self.of_compounds)
            if compound and (not found or _size(found[0]) < _size(compound[0])):
                self.sites.append(compound[0])
        for child in inner:
            self._search(child, expression)

    def _site(
        self, expression: ast.BinOp | ast.Call, parent: ast.AST, known: Sequence[Pattern]
    ) -> tuple[Site, list[ast.expr | str]] | None:
        """With its operands, as syntax where they are written inside it."""
        node = self.values.of.get(expression)
        # A helper's own body is searched separately.
        calls_helper = isinstance(expression, ast.Call) and isinstance(
            self.values.of.get(expression.func), JitSource
        )
        if not isinstance(node, Node) or calls_helper:
            return None
        for pattern in known:
            nodes = patterns.match(pattern, node)
            operands = [found for n in nodes or [] if (found := self._spelling(n, expression))]
            if nodes is None or len(operands) != len(nodes) or len(set(nodes)) != len(nodes):
                continue
            kinds = [self.values.kind(operand) for operand in nodes]
            if set(kinds) <= {NUMBER, INTEGER}:
                return None
            statement = parent if isinstance(parent, ast.AugAssign) else None
            site = Site(
                document=self.document,
                syntax=statement or expression,
                operands=[o if isinstance(o, str) else self.document.span(o) for o in operands],
                stands_alone=stands_alone(expression, parent),
                prefix=f"{ast.unparse(statement.target)} = " if statement else "",
                promises=self._promises,
                op=pattern.op,
                variant=pattern.variant,
                written=patterns.as_written(node, nodes),
                kinds=kinds,
            )
            return site, operands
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


def find_sites(functions: Sequence[Function]) -> list[Site]:
    known = patterns.all_patterns()
    return [site for function in functions for site in _Finder(function, known).sites]
