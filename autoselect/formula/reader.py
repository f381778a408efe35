"""Reads a jit function of values into an expression tree, without running it."""

import ast
import operator
from collections.abc import Callable, Sequence
from typing import Any, cast

from autoselect.core.errors import MisspeltError, UnsupportedError
from autoselect.formula import tree
from autoselect.formula.scope import UNKNOWN, JitSource, Scope, TritonName, attribute, jit_source
from autoselect.formula.tree import Node
from autoselect.formula.triton_calls import call_primitive, operand

# Helpers and static loops are unrolled, so a short source can describe an enormous formula.
MAX_STEPS = 20_000
MAX_HELPER_DEPTH = 16

# `x.shape[-1]`, which only a row's sum may be divided by.
ROW_LENGTH = object()
_LAST = ("1", "-1")
_ONLINE_SUM = ("autoselect.variants.rows", "online_sum_exp")

_OPERATORS: dict[type[ast.AST], tuple[str | None, Callable[..., Any]]] = {
    ast.Add: ("add", operator.add),
    ast.Sub: ("sub", operator.sub),
    ast.Mult: ("mul", operator.mul),
    ast.Div: ("div", operator.truediv),
    ast.BitAnd: ("and", operator.and_),
    ast.BitOr: ("or", operator.or_),
    ast.BitXor: ("xor", operator.xor),
    ast.LShift: ("shl", lambda a, b: a << b if b < 64 else None),
    ast.RShift: ("shr", operator.rshift),
    ast.Lt: ("lt", operator.lt),
    ast.LtE: ("le", operator.le),
    ast.Gt: ("gt", operator.gt),
    ast.GtE: ("ge", operator.ge),
    ast.Eq: ("eq", operator.eq),
    ast.NotEq: ("ne", operator.ne),
    ast.USub: ("neg", operator.neg),
    ast.Invert: ("not", operator.invert),
    ast.Not: (None, operator.not_),
    ast.Pow: (None, lambda a, b: a**b if abs(b) <= 256 and abs(a) < 1e39 else None),
    ast.FloorDiv: (None, operator.floordiv),
    ast.Mod: (None, operator.mod),
}


class _Returned(Exception):
    def __init__(self, value: object) -> None:
        self.value = value


class Reader:
    """Evaluates one function's syntax over tree nodes; Python numbers fold as constants."""

    def __init__(self, scope: Scope, caller: "Reader | None" = None, of_rows: bool = False) -> None:
        """With `of_rows`, its values are [rows, columns], and it may reduce along the last."""
        self.of_rows: bool = caller.of_rows if caller else of_rows
        self.scope = scope
        self.variables: dict[str, object] = {}
        self.depth: int = caller.depth + 1 if caller else 0
        self.root: Reader = caller.root if caller else self
        self.steps = 0

    def run(self, statements: Sequence[ast.stmt]) -> None:
        for statement in statements:
            self._count_step()
            match statement:
                case ast.Return(value=ast.expr() as value):
                    raise _Returned(self.evaluate(value))
                case ast.Assign(targets=targets, value=value):
                    result = self.evaluate(value)
                    for target in targets:
                        self._assign(target, result)
                case ast.AnnAssign(target=target, value=ast.expr() as value):
                    self._assign(target, self.evaluate(value))
                case ast.AugAssign(target=target, op=op, value=value):
                    self._assign(target, self._operate(op, target, value))
                case ast.If(test=test, body=body, orelse=orelse):
                    self.run(body if self._constant(test) else orelse)
                case ast.For(target=target, iter=ast.Call() as bounds, body=body, orelse=[]):
                    for index in self._static_range(bounds):
                        self._assign(target, index)
                        self.run(body)
                case ast.Expr(value=ast.Constant()) | ast.Pass():
                    pass
                case _:
                    raise _unreadable(statement)

    def evaluate(self, expression: ast.expr) -> object:
        self._count_step()
        match expression:
            case ast.Constant(value=value):
                return value
            case ast.Name(id=name):
                return self.variables[name] if name in self.variables else self.scope.lookup(name)
            case ast.Attribute(value=value, attr=name):
                owner = self.evaluate(value)
                if not isinstance(owner, Node):
                    return attribute(owner, name)
                if name == "shape" and self.of_rows:
                    return (UNKNOWN, ROW_LENGTH)
                return TritonName(f"triton.language.{owner.dtype}") if name == "dtype" else UNKNOWN
            case ast.Subscript(value=value, slice=index) if self.of_rows:
                if isinstance(shape := self.evaluate(value), tuple) and ast.unparse(index) in _LAST:
                    return shape[-1]
            case ast.BinOp(left=left, op=op, right=right):
                return self._operate(op, left, right)
            case ast.Compare(left=left, ops=[comparison], comparators=[right]):
                return self._operate(comparison, left, right)
            case ast.UnaryOp(op=ast.UAdd(), operand=inner):
                return self.evaluate(inner)
            case ast.UnaryOp(op=unary, operand=inner):
                return self._operate(unary, inner)
            case ast.IfExp(test=test, body=body, orelse=orelse):
                return self.evaluate(body if self._constant(test) else orelse)
            case ast.Tuple(elts=items):
                return tuple(self.evaluate(item) for item in items)
            case ast.Call():
                return self._call(expression)
        raise _unreadable(expression)

    def inline(self, helper: JitSource, args: Sequence[object], keywords: dict[str, Any]) -> object:
        if self.of_rows and helper.is_named(*_ONLINE_SUM):
            return tree.apply("sum_exp", *map(operand, args))
        inner = Reader(helper.scope, self)
        if inner.depth > MAX_HELPER_DEPTH:
            raise UnsupportedError(f"its helpers nest more than {MAX_HELPER_DEPTH} deep")
        names, defaults = helper.parameters, helper.definition.args.defaults
        bound = {n: inner.evaluate(d) for n, d in zip(names[::-1], defaults[::-1], strict=False)}
        inner.variables = bound | dict(zip(names, args, strict=False)) | keywords
        if len(args) > len(names) or set(inner.variables) != set(names):
            raise UnsupportedError(f"{helper.definition.name} is called with the wrong arguments")
        try:
            inner.run(helper.definition.body)
        except _Returned as returned:
            return returned.value
        raise UnsupportedError(f"{helper.definition.name} returns nothing")

    def _count_step(self) -> None:
        self.root.steps += 1
        if self.root.steps > MAX_STEPS:
            raise UnsupportedError(f"it unrolls to more than {MAX_STEPS} steps")

    def _assign(self, target: ast.expr, value: object) -> None:
        match target, value:
            case ast.Name(id=name), _:
                self.variables[name] = value
            case ast.Tuple(elts=names), tuple(values) if len(names) == len(values):
                for inner, item in zip(names, values, strict=True):
                    self._assign(inner, item)
            case _:
                raise _unreadable(target)

    def _constant(self, expression: ast.expr) -> int | float:
        value = self.evaluate(expression)
        if not isinstance(value, int | float):
            raise UnsupportedError("its control flow depends on a value")
        return value

    def _static_range(self, call: ast.Call) -> range:
        function = self.evaluate(call.func)
        if function is range or getattr(function, "leaf", None) in ("static_range", "range"):
            return range(*(int(self._constant(bound)) for bound in call.args))
        raise _unreadable(call)

    def _operate(self, op: ast.AST, *expressions: ast.expr) -> object:
        values = [self.evaluate(expression) for expression in expressions]
        name, fold = _OPERATORS.get(type(op), (None, None))
        if name in ("eq", "ne") and all(isinstance(value, TritonName) for value in values):
            first, second = (getattr(value, "leaf", None) for value in values)
            return (first == second) == (name == "eq")
        if name == "div" and values[1] is ROW_LENGTH and getattr(values[0], "op", None) == "sum":
            return tree.apply("mean", *cast(Node, values[0]).args)
        operands = [operand(value) for value in values]
        if any(isinstance(value, Node) for value in operands):
            if name is not None:
                return tree.apply(name, *operands)
        elif fold is not None:
            try:
                return fold(*operands)
            except (ArithmeticError, TypeError, ValueError) as error:
                raise UnsupportedError(f"a constant cannot be computed: {error}") from None
        raise UnsupportedError(f"it uses the {type(op).__name__} operator")

    def _call(self, call: ast.Call) -> object:
        args = [self.evaluate(arg) for arg in call.args]
        keywords = {str(keyword.arg): self.evaluate(keyword.value) for keyword in call.keywords}
        if isinstance(call.func, ast.Attribute):
            owner = self.evaluate(call.func.value)
            if isinstance(owner, Node):
                method = TritonName(f"triton.language.{call.func.attr}")
                return call_primitive(method, [owner, *args], keywords, self.of_rows)
        function = self.evaluate(call.func)
        if isinstance(function, JitSource):
            return self.inline(function, args, keywords)
        if isinstance(function, TritonName):
            return call_primitive(function, args, keywords, self.of_rows)
        if function is float and len(args) == 1 and isinstance(args[0], str | int | float):
            try:
                return float(args[0])
            except ValueError:
                pass
        raise _unreadable(call)


def _unreadable(syntax: ast.AST) -> UnsupportedError:
    return UnsupportedError(f"it uses `{ast.unparse(syntax).splitlines()[0][:60]}`")


def read(jit: Any, arguments: Sequence[tree.Operand], of_rows: bool = False) -> Node:
    """The formula of `jit` applied to `arguments`. Raises UnsupportedError with the obstacle."""
    source = jit_source(jit)
    result = Reader(source.scope, of_rows=of_rows).inline(source, arguments, {})
    if not isinstance(result, Node):
        raise UnsupportedError("its result does not depend on its arguments")
    return result


def read_or_call(jit: Any, arguments: Sequence[tree.Operand], of_rows: bool = False) -> Node:
    """Like `read`, but an unreadable function becomes a call that only Triton can run."""
    try:
        return read(jit, arguments, of_rows)
    except UnsupportedError:
        if of_rows:  # Triton would run it on a tile, with padding in its sums.
            raise
        nodes = [
            a if isinstance(a, Node) else tree.node("const", "float32", value=a) for a in arguments
        ]
        return tree.node("call", "float32", nodes, jit)


def obstacle(call: Node) -> str:
    """Why a `call` node cannot be run without Triton."""
    try:
        read(call.value, call.args)
    except MisspeltError as error:
        return str(error)
    except UnsupportedError as error:
        return f"only Triton can run it: {error}"
    return "it changed since it was read"
