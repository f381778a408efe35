"""Reads a kernel's expressions as formulas, where anything that is not arithmetic is a leaf."""

import ast
import itertools
from collections.abc import Sequence
from typing import Any

from autoselect.core.dtypes import FLOATS, NUMBER
from autoselect.core.errors import UnsupportedError
from autoselect.formula import primitives, tree
from autoselect.formula.reader import Reader
from autoselect.formula.scope import JitSource, Scope, TritonName, resolve
from autoselect.formula.tree import Node

INTEGER, FLOAT = "integer", "float"
_MAKE_INTEGERS = ("arange", "program_id", "num_programs", "cdiv", "argmax", "argmin", "randint")
_KEEP_DTYPE = ("sum", "max", "min", "cumsum", "trans", "reshape", "broadcast_to", "expand_dims")
_serial_numbers = itertools.count()


def named_kind(dtype: object) -> str | None:
    leaf = dtype.leaf if isinstance(dtype, TritonName) else ""
    return leaf if leaf in FLOATS else INTEGER if leaf.startswith(("int", "uint")) else None


def called_name(call: ast.Call, scope: Scope) -> str:
    """The last part of what is called, for Triton's functions and for methods."""
    function = resolve(call.func, scope)
    if isinstance(function, TritonName):
        return function.leaf
    is_method = isinstance(call.func, ast.Attribute) and not isinstance(function, JitSource)
    return call.func.attr if is_method else ""  # type: ignore[attr-defined]


class Values(Reader):
    """Every value is typed float32 here. `kind` is what the source says of its real type."""

    def __init__(self, scope: Scope) -> None:
        super().__init__(scope)
        self.of: dict[ast.expr, object] = {}
        self._kinds: dict[Node, str | None] = {}

    def leaf(self, kind: str | None = None, dtype: str = "float32") -> Node:
        node = tree.node("leaf", dtype, value=next(_serial_numbers))
        self._kinds[node] = kind
        return node

    def kind(self, value: object) -> str | None:
        """A dtype, FLOAT, INTEGER, NUMBER for a compile-time number, or None if unknown."""
        if not isinstance(value, Node):
            return NUMBER if isinstance(value, int | float) else None
        for node in tree.walk(value) if value not in self._kinds else ():
            if node not in self._kinds:
                self._kinds[node] = self._infer(node)
        return self._kinds[value]

    def _infer(self, node: Node) -> str | None:
        args = node.args[1:] if node.op == "where" else node.args
        kinds = {self._kinds[arg] for arg in args} - {NUMBER}
        if not kinds:
            return NUMBER
        if "float32" in kinds or node.op in primitives.DIVISIONS:
            return "float32"
        has_fraction = any(arg.op == "const" and isinstance(arg.value, float) for arg in args)
        is_float = (
            has_fraction or node.op in (*primitives.FUNCTIONS, "library") or kinds - {None, INTEGER}
        )
        if len(kinds) == 1 and (kinds <= {*FLOATS} or not is_float):
            return kinds.pop()
        # An integer beside an unknown is index arithmetic far more often than not.
        return FLOAT if is_float else INTEGER

    def evaluate(self, expression: ast.expr) -> object:
        if expression not in self.of:
            self.steps = 0
            for child in ast.iter_child_nodes(expression):
                inner = child.value if isinstance(child, ast.keyword) else child
                if isinstance(inner, ast.expr):
                    self.evaluate(inner)
            try:
                value = self._read(expression)
            except (UnsupportedError, RecursionError):
                value = self.leaf(self._kind_of_unread(expression))
            self.of[expression] = value
        return self.of[expression]

    def _read(self, expression: ast.expr) -> object:
        if isinstance(expression, ast.Subscript) and isinstance(
            inner := self.of[expression.value], Node
        ):
            return self._indexed(inner, ast.unparse(expression.slice).strip("()"))
        if isinstance(expression, ast.Call) and self._adds_an_axis(expression):
            return self._indexed(self.leaf(self._kind_of_unread(expression)), ":, None")
        value = super().evaluate(expression)
        if isinstance(expression, ast.Attribute) and isinstance(self.of[expression.value], Node):
            return None  # Such as `x.dtype`, which is not known here.
        if isinstance(value, Node) and (
            value.op in ("cast", "bitcast") or value.dtype not in ("float32", "bool")
        ):
            converted = tree.node("converted", "float32", [value])
            self._kinds[converted] = value.dtype if value.dtype in FLOATS else INTEGER
            return converted
        return value

    def _adds_an_axis(self, call: ast.Call) -> bool:
        keeps = any(k.arg == "keep_dims" and self.of[k.value] is True for k in call.keywords)
        return keeps or called_name(call, self.scope) == "expand_dims"

    def _indexed(self, inner: Node, index: str) -> Node:
        if inner.op == "div" and inner.args[0].op == "const":  # (1 / l)[:, None] is 1 / l[:, None].
            return tree.node("div", "float32", [inner.args[0], self._indexed(inner.args[1], index)])
        return tree.node("index", inner.dtype, [inner], index)

    def inline(self, helper: JitSource, args: Sequence[object], keywords: dict[str, Any]) -> object:
        if helper.has_kept_line or "dtype" in ast.dump(helper.definition):
            raise UnsupportedError("it is pinned, or depends on a dtype")
        return super().inline(helper, args, keywords)

    def _kind_of_unread(self, expression: ast.expr) -> str | None:
        if isinstance(expression, ast.BinOp):
            return (
                None
                if isinstance(
                    expression.op, ast.Pow | ast.Mod | ast.Add | ast.Mult | ast.Sub | ast.Div
                )
                else INTEGER
            )
        if not isinstance(expression, ast.Call):
            return None
        name = called_name(expression, self.scope)
        arguments = [
            self.of[a] for a in (*expression.args, *(k.value for k in expression.keywords))
        ]
        if name in ("to", "cast", "zeros", "full"):
            return next(filter(None, map(named_kind, arguments)), None)
        if name in _KEEP_DTYPE and arguments and isinstance(arguments[0], Node):
            kind = self.kind(arguments[0])
            return kind if kind in ("float32", INTEGER, None) else FLOAT
        if name == "where" and len(arguments) == 3:
            kinds = {self.kind(argument) for argument in arguments[1:]} - {NUMBER}
            return kinds.pop() if len(kinds) == 1 else None
        return INTEGER if name in _MAKE_INTEGERS else FLOAT if name == "dot" else None
