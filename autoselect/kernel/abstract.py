"""Runs a kernel and its helpers on descriptions of values, taking every branch that may be taken.

A subclass says what a description is. A tuple in the kernel is a Python tuple of them.
"""

import ast
import builtins
import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from autoselect.core.errors import UnsupportedError
from autoselect.formula.scope import TritonName, resolve
from autoselect.kernel.functions import Function, parameters_of

_MAX_STEPS = 500_000
_MAX_DEPTH = 16

Variables = dict[str, Any]


class Call(NamedTuple):
    """Of something other than a helper. A method's own tensor is its first argument."""

    #: That of a function of Triton's or Python's, or of a method. Empty for anything else.
    name: str
    args: list[Any]
    keywords: dict[str, Any]
    is_pythons: bool = False

    def given(self, position: int, keyword: str, default: Any = None) -> Any:
        return (
            self.args[position]
            if position < len(self.args)
            else self.keywords.get(keyword, default)
        )

    @property
    def values(self) -> list[Any]:
        return list(flattened((*self.args, *self.keywords.values())))


def flattened(value: Any) -> Iterator[Any]:
    if type(value) is tuple:
        for item in value:
            yield from flattened(item)
    else:
        yield value


class AbstractRun(ABC):
    """Raises UnsupportedError for a kernel that it cannot follow."""

    def __init__(self, kernel: Function) -> None:
        self.function = kernel
        self.variables: Variables = {}
        self._returned: list[Any] = []
        self._steps = self._depth = 0

    @abstractmethod
    def describe(self, expression: ast.expr) -> Any:
        """An expression other than a variable or a tuple."""

    @abstractmethod
    def either(self, first: Any, second: Any) -> Any:
        """What holds of a value that is one of the two."""

    @abstractmethod
    def truth(self, test: ast.expr) -> bool | None:
        """None if it may go either way."""

    @abstractmethod
    def loop(self, statement: ast.For | ast.While) -> None: ...

    def evaluate(self, expression: ast.expr) -> Any:
        self._steps += 1
        if self._steps > _MAX_STEPS:
            raise UnsupportedError("it has too many steps to follow")
        match expression:
            case ast.Name(id=name) if name in self.variables:
                return self.variables[name]
            case ast.Tuple(elts=items) | ast.List(elts=items):
                return tuple(map(self.evaluate, items))
            case ast.IfExp(test=test, body=body, orelse=orelse):
                return self.any_of([self.evaluate(e) for e in self._taken(test, body, orelse)])
            case (
                ast.Starred() | ast.NamedExpr() | ast.ListComp() | ast.GeneratorExp() | ast.Lambda()
            ):
                raise _unreadable(expression)
        return self.describe(expression)

    def any_of(self, values: Sequence[Any]) -> Any:
        if all(type(value) is tuple and len(value) == len(values[0]) for value in values):
            return tuple(self.any_of(items) for items in zip(*values, strict=True))
        return functools.reduce(self.either, flattened(tuple(values)))

    def merged(self, *states: Variables) -> Variables:
        names = dict.fromkeys(name for state in states for name in state)
        return {name: self.any_of([s[name] for s in states if name in s]) for name in names}

    def read_call(self, call: ast.Call) -> Call:
        args = [self.evaluate(argument) for argument in call.args]
        keywords = {str(keyword.arg): self.evaluate(keyword.value) for keyword in call.keywords}
        root = call.func
        while isinstance(root, ast.Attribute):
            root = root.value
        if isinstance(root, ast.Name) and root.id not in self.variables:
            called = resolve(call.func, self.function.scope)
            if isinstance(called, TritonName):
                return Call(called.leaf, args, keywords)
            is_pythons = called is getattr(builtins, root.id, None)
            return Call(root.id if is_pythons else "", args, keywords, is_pythons)
        if isinstance(call.func, ast.Attribute):
            return Call(call.func.attr, [self.evaluate(call.func.value), *args], keywords)
        return Call("", args, keywords)

    def enter(self, function: Function, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        """What it returns."""
        if self._depth > _MAX_DEPTH:
            raise UnsupportedError(f"its helpers nest more than {_MAX_DEPTH} deep")
        outer = self.function, self.variables, self._returned
        self.function, self.variables, self._returned = function, {}, []
        self._depth += 1
        definition = function.definition
        names = [parameter.arg for parameter in parameters_of(definition)]
        if definition.args.vararg:
            raise _unreadable(definition.args)
        defaults = zip(names[::-1], definition.args.defaults[::-1], strict=False)
        self.variables = {name: self.evaluate(default) for name, default in defaults}
        self.variables |= dict(zip(names, args, strict=False)) | dict(keywords)
        self.run(definition.body)
        result = self.any_of(self._returned or [self.evaluate(ast.Constant(None))])
        self._depth -= 1
        self.function, self.variables, self._returned = outer
        return result

    def run(self, statements: Sequence[ast.stmt]) -> None:
        for statement in statements:
            match statement:
                case ast.Assign(targets=targets, value=value):
                    result = self.evaluate(value)
                    for target in targets:
                        self.assign(target, result)
                case ast.AnnAssign(target=target, value=ast.expr() as value):
                    self.assign(target, self.evaluate(value))
                case ast.AugAssign(target=target):
                    self.assign(target, self.evaluate(_written_out(statement)))
                case ast.Expr(value=value):
                    self.evaluate(value)
                case ast.Return(value=ast.expr() as value):
                    self._returned.append(self.evaluate(value))
                case ast.Assert(test=test):
                    self.truth(test)
                case ast.If():
                    self._branch(statement)
                case ast.For() | ast.While():
                    self.loop(statement)
                case ast.With(body=body):
                    self.run(body)
                case ast.Return() | ast.Pass() | ast.AnnAssign():
                    pass
                case _:
                    raise _unreadable(statement)

    def assign(self, target: ast.expr, value: Any) -> None:
        match target:
            case ast.Name(id=name):
                self.variables[name] = value
            case ast.Tuple(elts=names):
                fits = type(value) is tuple and len(value) == len(names)
                for position, inner in enumerate(names):
                    self.assign(inner, value[position] if fits else value)
            case _:
                raise _unreadable(target)

    def _taken(self, test: ast.expr, if_true: Any, if_false: Any) -> list[Any]:
        truth = self.truth(test)
        return [if_true, if_false] if truth is None else [if_true if truth else if_false]

    def _branch(self, statement: ast.If) -> None:
        before, states = self.variables, []
        for branch in self._taken(statement.test, statement.body, statement.orelse):
            self.variables = dict(before)
            self.run(branch)
            states.append(self.variables)
        self.variables = self.merged(*states)


@functools.lru_cache(maxsize=1024)
def _written_out(statement: ast.AugAssign) -> ast.expr:
    """With the statement's place in the file."""
    return ast.copy_location(ast.BinOp(statement.target, statement.op, statement.value), statement)


def _unreadable(syntax: ast.AST) -> UnsupportedError:
    return UnsupportedError(f"it uses `{ast.unparse(syntax).splitlines()[0][:60]}`")
