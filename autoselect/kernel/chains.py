"""Finds the chains of a jit function: arithmetic, followed back through statements and helpers.

A chain ends at a value that anything else reads, so that two users of one value still agree. It
also ends at the terms of a sum of different values, where a last bit could be all that is left.
"""

import ast
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from autoselect.core.dtypes import NUMBER
from autoselect.core.errors import UnsupportedError
from autoselect.formula import text, tree
from autoselect.formula.matching import function_of
from autoselect.formula.reader import Reader
from autoselect.formula.scope import JitSource, Scope
from autoselect.formula.tree import Node
from autoselect.kernel import promises
from autoselect.kernel.document import Span
from autoselect.kernel.functions import Function, Walker, assigned, parameters_of, reachable
from autoselect.kernel.paths import Paths
from autoselect.kernel.sites import Spot, stands_alone
from autoselect.kernel.values import INTEGER, Values, called_name

MAX_OPERANDS = 6
_MAX_STEPS = 64
_FUNCTIONS = ("exp", "exp2", "log", "log2", "sqrt", "rsqrt", "sigmoid", "tanh", "erf")
_STEPS = (*_FUNCTIONS, "add", "sub", "mul", "div", "neg", "abs", "input", "const")
_OPERATORS = (ast.Add, ast.Sub, ast.Mult, ast.Div, ast.USub)


class Leaf(NamedTuple):
    """An operand of a chain, where it is first written."""

    syntax: ast.expr
    statement: ast.stmt
    kind: str | None
    #: The value of a named constant.
    constant: float | None
    #: Whether it is one of the function's own parameters, which nothing assigns.
    is_parameter: bool
    changes_in_the_loop: bool
    #: Whether its text gives the same value at the chain's end: as written, and after a rewrite.
    lasts: bool
    lasts_if_rewritten: bool
    #: A name that it can be given, and that nothing else has.
    spare_name: str

    @property
    def text(self) -> str:
        return ast.unparse(self.syntax)


@dataclass(frozen=True, eq=False, kw_only=True)
class Chain(Spot):
    """`written` is its formula over its leaves, and `syntax` is its last step."""

    written: Node
    leaves: list[Leaf]
    statement: ast.stmt
    #: The earlier statements that are part of it, and those of them that a rewrite makes needless.
    followed: list[ast.stmt]
    needless: list[ast.stmt]
    #: How it spells each library function that it calls.
    spellings: dict[str, str]
    #: The start of names that nothing else has.
    spare_prefix: str

    @property
    def name(self) -> str:
        return "chain"

    @property
    def identity(self) -> list[object]:
        names = [f"({leaf.text})" for leaf in self.leaves]
        return [text.one_line(self.written, names), *sorted(self.promises)]

    @property
    def is_quotient(self) -> bool:
        """Whether it only divides and multiplies."""
        steps = {node.op for node in tree.walk(self.written) if node.args}
        return "div" in steps and steps <= {"div", "mul", "neg"}

    @property
    def statements(self) -> list[ast.stmt]:
        return [*self.followed, self.statement]

    @property
    def replaced(self) -> list[Span]:
        return [self.span, *map(self.document.span, self.followed)]

    def displaces(self, other: Spot) -> bool:
        """A site may also name a variable that is not written in it."""
        named = {w for o in other.operands if isinstance(o, str) for w in re.findall(r"\w+", o)}
        return super().displaces(other) or bool(named & assigned(self.needless))


class _Part(NamedTuple):
    """An expression in a chain. A leaf has no parts, and a followed name has its value as one."""

    syntax: ast.expr
    statement: ast.stmt
    parts: tuple["_Part", ...] = ()

    def walk(self) -> Iterator["_Part"]:
        yield self
        for part in self.parts:
            yield from part.walk()


def _names_in(syntax: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(syntax) if isinstance(node, ast.Name)}


def _is_literal(syntax: ast.expr) -> bool:
    return not _names_in(syntax)


def _is_arithmetic(formula: object) -> bool:
    return isinstance(formula, Node) and all(
        function_of(node) in _STEPS or (node.op, node.dtype) == ("cast", "float32")
        for node in tree.walk(formula)
    )


def _may_gain(formula: Node) -> bool:
    steps = [function_of(node) for node in tree.walk(formula)]
    return (
        any(s in (*_FUNCTIONS, "div") for s in steps) or steps.count("mul") + steps.count("neg") > 1
    )


class _ChainReader(Reader):
    def __init__(self, scope: Scope, meanings: dict[ast.expr, Node | ast.expr]) -> None:
        super().__init__(scope)
        self._meanings = meanings

    def evaluate(self, expression: ast.expr) -> object:
        meaning = self._meanings.get(expression)
        if meaning is None:
            return super().evaluate(expression)
        return meaning if isinstance(meaning, Node) else self.evaluate(meaning)


class _Finder(Walker):
    def __init__(self, function: Function) -> None:
        super().__init__(function, Values(function.scope))
        self.chains: list[Chain] = []
        self._everywhere = Paths(function.definition)
        #: The value of each statement that a chain may lie in.
        self._expressions: dict[ast.stmt, ast.expr] = {}
        self._words = set(re.findall(r"\w+", self.document.text))
        self._spare_names: dict[ast.expr, str] = {}
        self.walk()

    def _has_effects(self, expression: ast.expr) -> bool:
        """A rewrite may move a leaf, or change the order of two."""
        calls = [node for node in ast.walk(expression) if isinstance(node, ast.Call)]
        helpers = [
            f for c in calls if c in self.function.calls for f in reachable(self.function.calls[c])
        ]
        syntax = [*(call.func for call in calls), *(helper.definition for helper in helpers)]
        return any(re.search("store|atomic", ast.dump(each)) for each in syntax)

    def _has_its_lines_to_itself(self, statement: ast.stmt) -> bool:
        (start, end), source = self.document.span(statement), self.document.text
        before = source[self.document.offset(statement.lineno) : start]
        return not before.strip() and not source[end:].lstrip(" \t").startswith(";")

    def visit(self, expression: ast.expr, statement: ast.stmt) -> None:
        if self._has_its_lines_to_itself(statement):
            self._expressions[statement] = expression
            self._search(expression, statement, statement)

    def _search(self, syntax: ast.AST, parent: ast.AST, statement: ast.stmt) -> None:
        if isinstance(syntax, ast.IfExp | ast.BoolOp | ast.Lambda | ast.ListComp):
            return  # What is written before the statement would run whichever way these go.
        inner = [(child, syntax) for child in ast.iter_child_nodes(syntax)]
        if isinstance(syntax, ast.expr) and (chain := self._chain(syntax, parent, statement)):
            self.chains.append(chain)
            own = [leaf.syntax for leaf in chain.leaves if leaf.statement is statement]
            parents = {
                child: node for node in ast.walk(syntax) for child in ast.iter_child_nodes(node)
            }
            inner = [(leaf, parents[leaf]) for leaf in own]
        for child, holder in inner:
            self._search(child, holder, statement)

    def _is_a_readable_helper(self, helper: JitSource, call: ast.Call) -> bool:
        args = [
            self.values.of[arg] if _is_literal(arg) else tree.argument(position, "float32")
            for position, arg in enumerate(call.args)
        ]
        try:
            return _is_arithmetic(Reader(self.function.scope).inline(helper, args, {}))
        except UnsupportedError:
            return False

    def _arguments(self, syntax: ast.expr) -> Sequence[ast.expr]:
        """None if it is no step of a chain."""
        value = self.values.of.get(syntax)
        if not isinstance(value, Node) or value.op == "leaf":
            return ()
        if self.values.kind(value) in (INTEGER, NUMBER):
            return ()
        match syntax:
            case ast.BinOp(left=left, op=op, right=right) if isinstance(op, _OPERATORS):
                return left, right
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return [operand]
            case ast.Call(func=function, args=args, keywords=[]):
                called = self.values.of.get(function)
                if isinstance(called, JitSource):
                    return args if self._is_a_readable_helper(called, syntax) else ()
                return args if len(args) == 1 and function_of(value) in _STEPS and called else ()
        return ()

    def _may_follow(self, source: ast.stmt | None, last: ast.stmt) -> bool:
        if source not in self._expressions or source is None:
            return False
        targets = getattr(source, "targets", [getattr(source, "target", None)])
        if len(targets) != 1 or not isinstance(targets[0], ast.Name):
            return False
        promised, own = (promises.made_for(each, self.document) for each in (last, source))
        return promised <= own and bool(self._arguments(self._expressions[source]))

    def _identity(self, leaf: _Part, paths: Paths) -> object:
        """Equal for two leaves only if they have the same value."""
        sources = [paths.source_of(name, leaf.statement) for name in sorted(_names_in(leaf.syntax))]
        has_call = any(isinstance(node, ast.Call) for node in ast.walk(leaf.syntax))
        return ast.unparse(leaf.syntax), has_call and leaf.statement, *sources

    def _values_in(self, part: _Part, paths: Paths) -> set[object]:
        leaves = (each for each in part.walk() if not each.parts)
        varying = (each for each in leaves if isinstance(self.values.of[each.syntax], Node))
        return {self._identity(leaf, paths) for leaf in varying}

    def _followed_back(self, last: _Part, paths: Paths, ends: set[ast.stmt]) -> _Part:
        budget = iter(range(8 * _MAX_STEPS))

        def part(syntax: ast.expr, statement: ast.stmt) -> _Part:
            if next(budget, None) is None:
                raise UnsupportedError("it has too many steps")
            if isinstance(syntax, ast.Name):
                source = paths.source_of(syntax.id, statement)
                if source and source not in ends and self._may_follow(source, last.statement):
                    return _Part(syntax, statement, (part(self._expressions[source], source),))
            parts = [part(argument, statement) for argument in self._arguments(syntax)]
            if parts and isinstance(getattr(syntax, "op", None), ast.Add | ast.Sub):
                left, right = (self._values_in(each, paths) for each in parts)
                if left and right and left != right:
                    parts = [_Part(each.syntax, statement) for each in parts]
            return _Part(syntax, statement, tuple(parts))

        return part(last.syntax, last.statement)

    @staticmethod
    def _read_elsewhere(root: _Part, paths: Paths) -> set[ast.stmt]:
        """Those of its statements whose value something outside it reads."""
        names = [p for p in root.walk() if isinstance(p.syntax, ast.Name) and p.parts]
        inside = {name.syntax for name in names}
        sources = {name.parts[0].statement: ast.unparse(name.syntax) for name in names}
        return {s for s, name in sources.items() if not paths.readers(name, s) <= inside}

    def _needless(self, root: _Part, followed: Sequence[ast.stmt]) -> list[ast.stmt]:
        """Those that nothing reads on any path, once the chain's last step no longer does."""
        document, staying = self.document, self._read_elsewhere(root, self._everywhere)
        for source in followed:
            lines = range(source.lineno, (source.end_lineno or 0) + 1)
            has_comment = any(line in document.comments for line in lines)
            if has_comment or not self._everywhere.precedes_in_its_block(source, root.statement):
                staying.add(source)
        for part in root.walk():  # What a statement that stays reads must stay too.
            if part.statement in staying:
                staying.update(each.statement for each in part.walk())
        return [source for source in followed if source not in staying]

    def _spare(self, stem: str) -> str:
        """No word of the file starts with it, so a number may be put after it."""
        while any(word.startswith(stem) for word in self._words):
            stem += "_"
        self._words.add(stem)
        return stem

    def _leaf(self, part: _Part, last: ast.stmt, paths: Paths, needless: list[ast.stmt]) -> Leaf:
        syntax, statement, definition = part.syntax, part.statement, self.function.definition
        value, names, loop = self.values.of[syntax], _names_in(syntax), paths.loop_around(last)
        calls = [node for node in ast.walk(syntax) if isinstance(node, ast.Call)]
        is_plain = isinstance(getattr(syntax, "value", syntax), ast.Name) and not calls
        can_be_repeated = is_plain or self.values.kind(value) == NUMBER

        def lasts(ignored: Sequence[ast.stmt]) -> bool:
            before, after = (
                [paths.source_of(name, at, ignored) for name in names] for at in (statement, last)
            )
            return statement is last or (can_be_repeated and before == after)

        if syntax not in self._spare_names:
            target = min(assigned([statement]), default="value")
            what = called_name(syntax, self.function.scope) if syntax in calls else ""
            self._spare_names[syntax] = self._spare(f"{target}_{what or 'operand'}")
        parameters = {p.arg for p in parameters_of(definition)} - assigned(definition.body)
        return Leaf(
            syntax=syntax,
            statement=statement,
            kind=self.values.kind(value),
            constant=float(value) if isinstance(value, int | float) else None,
            is_parameter=isinstance(syntax, ast.Name) and syntax.id in parameters,
            changes_in_the_loop=loop is not None and bool(calls or names & assigned([loop])),
            lasts=lasts(()),
            lasts_if_rewritten=lasts(needless),
            spare_name=self._spare_names[syntax],
        )

    def _read(self, root: _Part, paths: Paths) -> tuple[object, list[_Part]]:
        """Its formula, and the first of the leaves that stand for each operand."""
        meanings: dict[ast.expr, Node | ast.expr] = {}
        operands: dict[object, _Part] = {}
        for part in root.walk():
            if part.parts and isinstance(part.syntax, ast.Name):
                meanings[part.syntax] = part.parts[0].syntax
            elif not part.parts and not _is_literal(part.syntax):
                operands.setdefault(identity := self._identity(part, paths), part)
                meanings[part.syntax] = tree.argument(list(operands).index(identity), "float32")
        formula = _ChainReader(self.function.scope, meanings).evaluate(root.syntax)
        return formula, list(operands.values())

    def _chain(self, syntax: ast.expr, parent: ast.AST, statement: ast.stmt) -> Chain | None:
        if not self._arguments(syntax) or self.document.has_comment_inside(syntax):
            return None
        paths, ends = Paths(self.function.definition, statement), set[ast.stmt]()
        try:
            root = self._followed_back(_Part(syntax, statement), paths, ends)
            while shared := self._read_elsewhere(root, paths):
                ends |= shared
                root = self._followed_back(root, paths, ends)
            written, operands = self._read(root, paths)
        except UnsupportedError:
            return None
        if not (isinstance(written, Node) and _is_arithmetic(written) and _may_gain(written)):
            return None
        nodes = tree.walk(written)
        if not sum(node.op == "input" for node in nodes) == len(operands) <= MAX_OPERANDS:
            return None
        if len(nodes) > _MAX_STEPS or any(self._has_effects(each.syntax) for each in operands):
            return None
        followed = list(dict.fromkeys(p.statement for p in root.walk()))[1:]
        needless, is_whole = self._needless(root, followed), isinstance(parent, ast.AugAssign)
        calls = [p.syntax for p in root.walk() if p.parts and isinstance(p.syntax, ast.Call)]
        return Chain(
            document=self.document,
            syntax=statement if is_whole else syntax,
            operands=[self.document.span(each.syntax) for each in operands],
            stands_alone=stands_alone(syntax, parent),
            prefix=f"{ast.unparse(syntax.left)} = " if is_whole else "",  # type: ignore[attr-defined]
            promises=promises.made_for(statement, self.document),
            written=written,
            leaves=[self._leaf(each, statement, paths, needless) for each in operands],
            statement=statement,
            followed=followed,
            needless=needless,
            spellings={called_name(c, self.function.scope): ast.unparse(c.func) for c in calls},
            spare_prefix=self._spare(f"{min(assigned([statement]), default='value')}_step"),
        )


def find_chains(functions: Sequence[Function]) -> list[Chain]:
    """Not one that is part of a longer one."""
    found = [chain for function in functions for chain in _Finder(function).chains]
    return [
        chain
        for chain in found
        if not any(chain.statement in other.followed and chain.excludes(other) for other in found)
    ]
