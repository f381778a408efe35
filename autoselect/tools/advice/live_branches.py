"""The code that a kernel's launches can reach, and the branches that they all turn off."""

import ast
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from autoselect.formula.scope import UNKNOWN, TritonName, attribute
from autoselect.kernel.functions import Function, assigned, parameters_of, reachable
from autoselect.kernel.sites import Spot
from autoselect.tools.advice.stated import Stated, Type

# Past this many sets of constants for one helper, as in a recursion, none is taken as known.
_MAX_CALLS = 32
# A run-time argument. All that a branch can know of it is that it is not None.
_PRESENT = object()
_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: lambda item, items: item in items,
    ast.NotIn: lambda item, items: item not in items,
    ast.Not: operator.not_,
    ast.USub: operator.neg,
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: lambda a, b: (a + 0) * (b + 0),  # Of numbers only: a repeated string has no limit.
    ast.FloorDiv: operator.floordiv,
    ast.Mod: lambda a, b: (a + 0) % b,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
}

SomeSpot = TypeVar("SomeSpot", bound=Spot)


def _is_constant(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_constant, value))
    return isinstance(value, int | float | str | TritonName | None)


def _plain(value: object) -> object:
    """With one spelling for each dtype."""
    if isinstance(value, Type | TritonName):
        return TritonName(value.dtype if isinstance(value, Type) else value.leaf)
    return value


class Reach:
    """Of one function, for one set of known arguments."""

    def __init__(self, function: Function, arguments: Stated, outside: Stated) -> None:
        """`outside` holds values for the globals that cannot be read."""
        self.function, self._outside = function, outside
        self.nodes: set[ast.AST] = set()
        #: For each test, or part of one, that the arguments decide.
        self.truths: dict[ast.expr, bool] = {}
        #: Each helper that is called, with what is known of its arguments.
        self.calls: list[tuple[Function, Stated]] = []
        definition = function.definition
        names = assigned(definition.body) | {each.arg for each in parameters_of(definition)}
        self._variables: Stated = dict.fromkeys(names, UNKNOWN) | arguments
        self._block(definition.body)

    def _block(self, statements: Sequence[ast.stmt]) -> bool:
        """Whether its end can be reached."""
        return all(map(self._statement, statements))

    def _forget(self, syntax: ast.AST) -> None:
        self._variables |= dict.fromkeys(assigned([syntax]), UNKNOWN)

    def _statement(self, statement: ast.stmt) -> bool:
        self.nodes.add(statement)
        match statement:
            case ast.If():
                return self._branch(statement)
            case (
                ast.Assign(targets=[ast.Name(id=name) as target], value=value)
                | ast.AnnAssign(target=ast.Name(id=name) as target, value=ast.expr() as value)
            ):
                self.nodes.add(target)
                self._variables[name] = self._value(value)
            case _:
                self._forget(statement)
                for child in ast.iter_child_nodes(statement):
                    if isinstance(child, ast.expr | ast.withitem):
                        self._value(child)
                if not isinstance(statement, ast.While) or self.truths.get(statement.test, True):
                    self._block(getattr(statement, "body", []))
                self._forget(statement)
                self._block(getattr(statement, "orelse", []))
        return not isinstance(statement, ast.Return)

    def _branch(self, statement: ast.If) -> bool:
        truth, before, ends = self._truth(statement.test), self._variables, []
        for is_taken, arm in ((True, statement.body), (False, statement.orelse)):
            self._variables = dict(before)
            if truth in (is_taken, None) and self._block(arm):
                ends.append(self._variables)
        if ends:
            first, last = ends[0], ends[-1]
            self._variables = {n: x if x == last.get(n) else UNKNOWN for n, x in first.items()}
        return bool(ends)

    def _truth(self, test: ast.expr) -> bool | None:
        self._value(test)
        return self.truths.get(test)

    def _value(self, syntax: ast.AST) -> object:
        self.nodes.add(syntax)
        value = self._read(syntax)
        if isinstance(syntax, ast.expr) and _is_constant(value):
            self.truths[syntax] = bool(value)
        return _plain(value)

    def _read(self, syntax: ast.AST) -> object:
        if isinstance(syntax, ast.IfExp):
            truth = self._truth(syntax.test)
            if truth is not None:
                return self._value(syntax.body if truth else syntax.orelse)
        of = {child: self._value(child) for child in ast.iter_child_nodes(syntax)}
        match syntax:
            case ast.Constant(value=value):
                return value
            case ast.Name(id=name) if name in self._variables:
                return self._variables[name]
            case ast.Name(id=name):
                found = self.function.scope.lookup(name)
                return self._outside.get(name, UNKNOWN) if found is UNKNOWN else found
            case ast.Attribute(value=owner, attr=name) if of[owner] is not _PRESENT:
                return attribute(of[owner], name)
            case ast.keyword(value=value):
                return of[value]
            case ast.Tuple(elts=items) | ast.List(elts=items):
                return tuple(of[item] for item in items)
            case ast.BoolOp(op=op, values=parts):
                decisive = isinstance(op, ast.Or)
                if settling := [part for part in parts if self.truths.get(part) is decisive]:
                    parts = parts[: parts.index(settling[0]) + 1]
                    self.truths[syntax] = decisive
                return of[parts[-1]] if all(part in self.truths for part in parts) else UNKNOWN
            case ast.Compare(left, [ast.Is() | ast.IsNot() as test], [ast.Constant(None)]):
                if of[left] is not UNKNOWN:
                    return (of[left] is None) == isinstance(test, ast.Is)
            case ast.Compare(left, [sign], [right]) | ast.BinOp(left, sign, right):
                return _operate(sign, of[left], of[right])
            case ast.UnaryOp(op=ast.Not(), operand=inner) if inner in self.truths:
                return not self.truths[inner]
            case ast.UnaryOp(op=unary, operand=inner):
                return _operate(unary, of[inner])
            case ast.Call() if syntax in self.function.calls:
                self._note_call(syntax, of)
            case ast.Call(func=called, args=[inner]) if of[called] == TritonName("constexpr"):
                return of[inner]
        return UNKNOWN

    def _note_call(self, call: ast.Call, of: Mapping[ast.AST, object]) -> None:
        helper = self.function.calls[call]
        is_spread = any(isinstance(argument, ast.Starred) for argument in call.args)
        names = [] if is_spread else [each.arg for each in parameters_of(helper.definition)]
        given = {name: of[argument] for name, argument in zip(names, call.args, strict=False)}
        given |= {keyword.arg: of[keyword] for keyword in call.keywords if keyword.arg}
        known = {name: x for name, x in given.items() if _is_constant(x) or x is _PRESENT}
        self.calls.append((helper, known))


def _operate(op: ast.AST, *operands: object) -> object:
    if type(op) in _OPERATORS and _is_constant(operands):
        with suppress(ArithmeticError, TypeError):
            return _OPERATORS[type(op)](*operands)
    return UNKNOWN


def _arguments(kernel: Function, launch: Stated) -> Stated:
    return {
        parameter.arg: _plain(value)
        if value is None or "constexpr" in ast.unparse(parameter)
        else _PRESENT
        for parameter in parameters_of(kernel.definition)
        if (value := launch.get(parameter.arg, UNKNOWN)) is not UNKNOWN
    }


def _reaches(kernel: Function, launches: Iterable[Stated]) -> dict[Function, list[Reach]]:
    found: dict[Function, list[Reach]] = defaultdict(list)
    parameters, seen = {each.arg for each in parameters_of(kernel.definition)}, set()
    for launch in launches:
        outside = {name: value for name, value in launch.items() if name not in parameters}
        waiting = [(kernel, _arguments(kernel, launch))]
        while waiting:
            function, known = waiting.pop()
            if function is not kernel and len(found[function]) >= _MAX_CALLS:
                known = {}
            if (key := (function, repr(known), repr(outside))) not in seen:
                seen.add(key)
                found[function].append(reach := Reach(function, known, outside))
                waiting += [call for call in reach.calls if call[0] is not kernel]
                # A kernel that calls itself may give any values.
                waiting += [(kernel, {}) for call in reach.calls if call[0] is kernel]
    return found


class Branches:
    """Of a kernel and its helpers. `launches` holds the known values of each launch."""

    def __init__(self, kernel: Function, launches: Sequence[Stated] = ({},)) -> None:
        #: Empty for a helper that only a branch that is off calls.
        self.reaches = _reaches(kernel, launches)
        self._spans_off: set[object] = set()
        self._lines_off: set[tuple[str, int]] = set()
        for function in reachable(kernel):
            self._note_what_is_off(function)

    def _note_what_is_off(self, function: Function) -> None:
        document, definition = function.document, function.definition
        reached = {node for reach in self.reaches[function] for node in reach.nodes}
        walked = (node for statement in definition.body for node in ast.walk(statement))
        nodes = [node for node in walked if isinstance(node, ast.stmt | ast.expr)]
        off = [node for node in nodes if node not in reached]
        lines = {line for n in off for line in range(n.lineno, (n.end_lineno or 0) + 1)}
        lines -= {node.lineno for node in nodes if node in reached}
        lines |= set() if reached else {definition.lineno}
        self._spans_off |= {(document.path, document.span(node)) for node in off}
        self._lines_off |= {(document.path, line) for line in lines}

    def is_off(self, file: str, line: int) -> bool:
        """Not a line of which a part is reached."""
        return (file, line) in self._lines_off

    def reached(self, spots: Iterable[SomeSpot]) -> list[SomeSpot]:
        return [spot for spot in spots if (spot.document.path, spot.span) not in self._spans_off]
