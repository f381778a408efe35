"""The value of an expression in host code, along one path through its function."""

import ast
import functools
import operator
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from autoselect.formula.scope import UNKNOWN, TritonName
from autoselect.tools.advice.host import names, tensors, values
from autoselect.tools.advice.host.values import Axes, Dotted, Number, Size, Table, Tensor, Variables
from autoselect.tools.advice.stated import Type, type_named

Callee = ast.Lambda | ast.FunctionDef
_FLAG, _CORES = Number(bool, Size.FIXED), Number(int, Size.CORES)
# What `*shape` stands for in a call, when its length is unknown.
_ANY_SHAPE = Axes(Number(int), Number(int), Number(int))
_COMPARISONS: dict[type[ast.AST], Callable[[Any, Any], bool]] = {
    ast.Eq: operator.eq,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.In: lambda a, b: a in b,
}
_OPPOSITES: dict[type[ast.AST], type[ast.cmpop]] = {
    ast.NotEq: ast.Eq,
    ast.GtE: ast.Lt,
    ast.Gt: ast.LtE,
    ast.IsNot: ast.Is,
    ast.NotIn: ast.In,
}


@functools.lru_cache(maxsize=2**14)
def positive(test: ast.expr) -> tuple[ast.expr, str, bool]:
    """It without negations, the key of that test's outcome, and whether the two agree."""
    match test:
        case ast.UnaryOp(op=ast.Not(), operand=inner):
            plain, key, agrees = positive(inner)
            return plain, key, not agrees
        case ast.Compare(left, [op], right) if type(op) in _OPPOSITES:
            plain = ast.Compare(left, [_OPPOSITES[type(op)]()], right)
            return plain, f"?{ast.unparse(plain)}", False
    return test, f"?{ast.unparse(test)}", True


def _is_constant(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_constant, value))
    return isinstance(value, int | float | str | Type | None)


def _compared(op: ast.cmpop, a: object, b: object) -> bool | None:
    if isinstance(op, ast.Is) and b is None:
        exists = getattr(a, "is_certain", False) or values.as_number(a).kind or _is_constant(a)
        return a is None if exists else None
    if _is_constant(a) and _is_constant(b):
        with suppress(KeyError, TypeError):
            return _COMPARISONS[type(op)](a, b)
    return None


class Evaluator:
    """A subclass knows the file: its globals, its classes, and how to follow a call."""

    def outer(self, name: str) -> object:
        raise NotImplementedError

    def of_self(self, node: ast.Attribute) -> object:
        raise NotImplementedError

    def result(self, callee: Callee, given: Sequence[object], variables: Variables) -> object:
        raise NotImplementedError

    def truth(self, test: ast.expr, variables: Variables) -> bool | None:
        plain, key, agrees = positive(test)
        found = variables.get(key)
        if not isinstance(found, bool):
            match plain:
                case ast.BoolOp(op, parts):
                    truths = {self.truth(part, variables) for part in parts}
                    decisive = isinstance(op, ast.Or)
                    others = None if None in truths else not decisive
                    found = decisive if decisive in truths else others
                case ast.Compare(left, [comparison], [right]):
                    sides = (self.value(side, variables) for side in (left, right))
                    found = _compared(comparison, *sides)
                case ast.Compare():
                    found = None
                case _:
                    value = self.value(plain, variables)
                    found = bool(value) if _is_constant(value) else None
        return None if found is None else found == agrees

    def value(self, node: ast.expr | None, variables: Variables) -> object:
        match node:
            case None:
                return None
            case ast.Constant(value=value):
                return value if _is_constant(value) else UNKNOWN
            case ast.Name(id=name):
                return variables[name] if name in variables else self.outer(name)
            case ast.Attribute():
                return self._attribute(node, variables)
            case ast.Subscript(owner, ast.Slice(start, stop, None)):
                return tensors.sliced(*(self.value(e, variables) for e in (owner, start, stop)))
            case ast.Subscript(owner, index):
                key = self.value(index, variables)
                return self._keyed(key, tensors.item(self.value(owner, variables), key))
            case ast.BinOp(left, op, right):
                return values.operated(op, *(self.value(e, variables) for e in (left, right)))
            case ast.UnaryOp(ast.USub(), inner):
                return values.operated(ast.Mult(), -1, self.value(inner, variables))
            case ast.Compare() | ast.UnaryOp(ast.Not()):
                return UNKNOWN if self._of_tensors(node, variables) else self._flag(node, variables)
            case ast.BoolOp(_, parts):
                found = values.joined(self.value(part, variables) for part in parts)
                is_flag = values.as_number(found).kind is bool
                return self._flag(node, variables) if is_flag else found
            case ast.IfExp(test, body, orelse):
                truth = self.truth(test, variables)
                taken = [body, orelse] if truth is None else [body if truth else orelse]
                return values.joined(self.value(part, variables) for part in taken)
            case ast.Tuple(parts):
                return UNKNOWN if (items := self.items(parts, variables)) is None else tuple(items)
            case ast.Dict(keys, parts):
                named = [key and self.value(key, variables) for key in keys]
                return self._table(list(zip(named, parts, strict=True)), variables)
            case ast.Lambda():
                return node
            case ast.Call():
                return self._call(node, variables)
        return UNKNOWN

    def items(
        self, parts: Sequence[ast.expr], variables: Variables, count: int | None = None
    ) -> list[object] | None:
        """None if their number is unknown. Given `count`, one shape among them fills it."""
        found: list[object] = []
        is_alone = sum(isinstance(part, ast.Starred) for part in parts) == 1
        for part in parts:
            if not isinstance(part, ast.Starred):
                found.append(self.value(part, variables))
            elif isinstance(spread := self.value(part.value, variables), tuple):
                found += spread
            elif isinstance(spread, Axes) and count and is_alone:
                found += spread.unpacked(count - len(parts) + 1)
            else:
                return None
        return found

    def keywords(self, call: ast.Call, variables: Variables) -> Table:
        return self._table([(k.arg, k.value) for k in call.keywords], variables, is_call=True)

    def _table(
        self, pairs: Sequence[tuple[object, ast.expr]], variables: Variables, is_call: bool = False
    ) -> Table:
        """What is unknown may replace an earlier key of a dict, but not of a call."""
        items: Variables = {}
        rest = None
        for key, part in pairs:
            value = self.value(part, variables)
            if isinstance(key, str):
                # An inner dict may be changed through another name.
                items[key] = UNKNOWN if isinstance(value, Table) else value
                continue
            inner = value if key is None and isinstance(value, Table) else Table({}, UNKNOWN)
            items = (items if is_call or not inner.rest else {}) | inner.items
            rest = rest or inner.rest
        return Table(items, rest)

    def _flag(self, test: ast.expr, variables: Variables) -> object:
        truth = self.truth(test, variables)
        return _FLAG if truth is None else truth

    def _of_tensors(self, node: ast.Compare | ast.UnaryOp, variables: Variables) -> bool:
        """Whether it may be a comparison of tensors, which gives a tensor."""
        if isinstance(node, ast.UnaryOp):
            return False
        if isinstance(node.ops[0], ast.Is | ast.IsNot | ast.In | ast.NotIn):
            return False
        sides = [self.value(side, variables) for side in (node.left, *node.comparators)]
        if any(isinstance(side, str | Type) for side in sides):
            return False
        return not all(values.as_number(side).kind for side in sides)

    @staticmethod
    def _keyed(key: object, found: object) -> object:
        is_cores = found is UNKNOWN and isinstance(key, str) and names.counts_cores(key)
        return _CORES if is_cores else found

    def _attribute(self, node: ast.Attribute, variables: Variables) -> object:
        owner = self.value(node.value, variables)
        if isinstance(owner, TritonName):
            return TritonName(f"{owner.path}.{node.attr}")
        if owner == Dotted("torch"):
            is_dtype = node.attr.islower() and (dtype := type_named(node.attr))
            return dtype if is_dtype else Dotted(f"torch.{node.attr}")
        if getattr(node.value, "id", None) == "self":
            return self._keyed(node.attr, self.of_self(node))
        return self._keyed(node.attr, tensors.attribute(owner, node.attr))

    def _call(self, call: ast.Call, variables: Variables) -> object:
        name = getattr(call.func, "attr", getattr(call.func, "id", ""))
        if names.counts_cores(name):
            return _CORES
        given, table = self.items(call.args, variables), self.keywords(call, variables)
        if isinstance(call.func, ast.Attribute):
            return self._member(self.value(call.func.value, variables), name, given, table)
        function = self.value(call.func, variables)
        if function == Dotted("dict"):
            return UNKNOWN if call.args else table
        if given is None or call.keywords:
            return UNKNOWN
        match function:
            case ast.Lambda() | ast.FunctionDef():
                return self.result(function, given, variables)
            case Dotted("len") if given:
                return tensors.length(given[0])
            case Dotted() | TritonName():
                return values.of_function(getattr(function, "leaf", name), given)
        return UNKNOWN

    def _member(self, owner: object, name: str, given: list[object] | None, table: Table) -> object:
        """The result of a method, or of a module's function."""
        if given is None:
            given = [UNKNOWN] if name == "to" else [_ANY_SHAPE]
        unread: Variables = {"dtype": UNKNOWN, "memory_format": UNKNOWN} if table.rest else {}
        if owner == Dotted("torch"):
            return tensors.of_torch(name, given, unread | table.items)
        if owner == Dotted("math") or isinstance(owner, TritonName):
            return UNKNOWN if table.items or table.rest else values.of_function(name, given)
        if not (isinstance(owner, Tensor) or owner is UNKNOWN):
            return UNKNOWN
        if name == "get" and given:
            return self._keyed(given[0], UNKNOWN)
        return tensors.method(owner, name, given, unread | table.items)
