"""Reads a kernel and its helpers as terms, from its arguments' types and none of their values."""

import ast
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from autoselect.core.dtypes import NUMBER
from autoselect.formula.scope import UNKNOWN, TritonName, attribute, meaning, resolve
from autoselect.kernel.abstract import AbstractRun, Call, Variables, flattened
from autoselect.kernel.functions import Function, assigned, parameters_of
from autoselect.kernel.terms import Term, parts, promoted
from autoselect.precision.demands import Typed

_OPERATORS: dict[type, str] = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.FloorDiv: "div", ast.Mod: "mod"},
    **{ast.RShift: "shr", ast.LShift: "shl", ast.BitAnd: "and", ast.BitOr: "or"},
}
_ORDERINGS = (ast.Lt, ast.LtE, ast.Gt, ast.GtE, ast.Eq, ast.NotEq)
_HINTS = ("multiple_of", "max_contiguous", "max_constancy", "constexpr")
_RESHAPING = ("broadcast_to", "reshape", "expand_dims", "trans", "view", "ravel")


def _folded(operator: type, a: int, b: int) -> int:
    """Raises KeyError for an operator whose result on constants differs from that on tensors."""
    results: dict[type, int] = {ast.Add: a + b, ast.Sub: a - b, ast.Mult: a * b}
    if 0 <= b < 64 and abs(a) < 2**64:
        results |= {ast.Pow: a**b, ast.LShift: a << b}
    return results[operator]


def is_unrolled(loop: ast.stmt) -> bool:
    return isinstance(loop, ast.For) and "static_range" in ast.unparse(loop.iter)


def _defaults(helper: Function, positional: int) -> dict[str, Any]:
    """Of the parameters that a call leaves out."""
    names = [parameter.arg for parameter in helper.definition.args.args]
    pairs = zip(names[::-1], helper.definition.args.defaults[::-1], strict=False)
    return {
        name: value.value if isinstance(value, ast.Constant) else resolve(value, helper.scope)
        for name, value in pairs
        if name not in names[:positional]
    }


class Access(NamedTuple):
    call: ast.Call
    #: `load`, `store`, or that of an atomic.
    name: str
    address: Term
    mask: Term | None
    #: What it stores, or what it gives where it is masked.
    value: Term | None
    #: The loops around it, and around the calls that lead to it, with the outermost first.
    loops: tuple[ast.stmt, ...]


@dataclass
class Visit:
    """One pass through a function. A helper has one for each call."""

    function: Function
    of: dict[ast.expr, Term] = field(default_factory=dict)
    #: The variables, just before and just after each statement.
    before: dict[ast.stmt, dict[str, Any]] = field(default_factory=dict)
    after: dict[ast.stmt, dict[str, Any]] = field(default_factory=dict)
    #: The expressions that run only if a test of some run-time value lets them.
    guarded: set[ast.expr] = field(default_factory=set)
    accesses: list[Access] = field(default_factory=list)


class Reading(AbstractRun):
    """Raises UnsupportedError for a kernel that it cannot follow."""

    def __init__(self, kernel: Function, types: Mapping[str, Typed]) -> None:
        super().__init__(kernel)
        self.visits: list[Visit] = []
        self._types, self._visit = types, Visit(kernel)
        self._terms: dict[object, Term] = {}
        self._loops: tuple[ast.stmt, ...] = ()
        self._used: set[Term] = set()
        self._is_guarded = False
        names = [parameter.arg for parameter in parameters_of(kernel.definition)]
        self._enter(kernel, [], {name: self._parameter(name) for name in names})
        #: The tiles that are computed, and those that a compiler turns into sizes and strides.
        self.computed = parts(self._used, opaque=("load",))
        accesses = [access for visit in self.visits for access in visit.accesses]
        regular = (t for a in accesses for t in (a.address, a.mask) if t and t.is_regular)
        self.addressing = parts(regular, opaque=("load",))

    def _parameter(self, name: str) -> Term:
        if (typed := self._types.get(name)) is None:
            return Term("parameter", None, value=name)
        dtype = typed.dtype if typed.is_scalar else f"*{typed.dtype}"
        return Term("parameter", dtype, value=name, guesses=frozenset(filter(None, [typed.guess])))

    def _step(
        self, op: str, dtype: str | None, *args: Term, value: object = None, is_tile: bool = False
    ) -> Term:
        key = (op, dtype, args, type(value), value)
        if key not in self._terms:
            loops = frozenset[ast.stmt]().union(*(arg.loops for arg in args))
            guesses = frozenset().union(*(arg.guesses for arg in args))
            is_tile = is_tile or any(arg.is_tile for arg in args)
            self._terms[key] = term = Term(op, dtype, args, value, is_tile, loops, guesses)
            self._used.update(() if term.is_regular else args)
        return self._terms[key]

    def _opaque(self, dtype: str | None, *args: Any, op: str = "opaque", **fields: Any) -> Term:
        """A value of its own, which is the same as no other."""
        terms = map(self._term, flattened(args))
        return replace(self._step(op, dtype, *terms, value=object()), **fields)

    def _term(self, value: Any) -> Term:
        if isinstance(value, Term):
            return value
        if type(value) is tuple:
            return self._opaque(None, value)
        value = meaning(value)
        if isinstance(value, TritonName) or not isinstance(value, int | float | str | None):
            return Term("name", None, value=value)
        dtype = {int: NUMBER, float: "float32", bool: "bool"}.get(type(value))
        return self._step("constant", dtype, value=value)

    def _value(self, expression: ast.expr) -> Term:
        return self._term(self.evaluate(expression))

    def evaluate(self, expression: ast.expr) -> Any:
        value = super().evaluate(expression)
        if isinstance(value, Term):
            self._visit.of[expression] = value
        self._visit.guarded.update([expression] if self._is_guarded else [])
        return value

    def run(self, statements: Sequence[ast.stmt]) -> None:
        for statement in statements:
            self._visit.before[statement] = dict(self.variables)
            was_guarded = self._is_guarded
            super().run([statement])
            self._visit.after[statement] = dict(self.variables)
            exits = (isinstance(node, ast.Return) for node in ast.walk(statement))
            self._is_guarded = was_guarded or (self._is_guarded and any(exits))

    def assign(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Tuple) and isinstance(value, Term):
            value = tuple(self._opaque(None, value, is_tile=True) for _ in target.elts)
        elif isinstance(target, ast.Name) and isinstance(value, Term) and value.literal is not None:
            value = self._opaque(NUMBER, value, op="named")
        super().assign(target, value)

    def truth(self, test: ast.expr) -> None:
        compared = (term for term in parts([self._value(test)]) if term.op == "compare")
        sides = (side for term in compared for side in term.args)
        self._is_guarded |= any(side.dtype != NUMBER and side.op != "constant" for side in sides)

    def either(self, first: Any, second: Any) -> Term:
        if first is second:
            return self._term(first)
        terms = self._term(first), self._term(second)
        dtypes = {"int32" if each.dtype == NUMBER else each.dtype for each in terms}
        dtype = dtypes.pop() if len(dtypes) == 1 else None
        return self._opaque(dtype, first, second, op="either", loops=frozenset(self._loops))

    def merged(self, *states: Variables) -> Variables:
        """What only one branch sets is a value of its own, which no other name stands for."""
        return {
            name: value if all(name in state for state in states) else self._alone(value)
            for name, value in super().merged(*states).items()
        }

    def _alone(self, value: Any) -> Any:
        is_plain = isinstance(value, Term) and value.op != "name"
        return self._opaque(value.dtype, value, op="unsure") if is_plain else value

    def _carried(self, value: Any, loop: ast.stmt) -> Term:
        """Triton lets no loop change a variable's type, unless it is unrolled."""
        term = self._term(value)
        dtype = None if is_unrolled(loop) else "int32" if term.dtype == NUMBER else term.dtype
        return self._opaque(dtype, term, op="carried", value=loop, loops=frozenset(self._loops))

    def loop(self, statement: ast.For | ast.While) -> None:
        changed = assigned([statement]) & self.variables.keys()
        counted = getattr(statement, "iter", None)
        call = self.read_call(counted) if isinstance(counted, ast.Call) else Call("", [], {})
        self._loops += (statement,)
        self.variables |= {name: self._carried(self.variables[name], statement) for name in changed}
        if isinstance(statement, ast.For):
            self.assign(statement.target, self._counter(call, statement))
        else:
            self.truth(statement.test)
        self.run(statement.body)
        for name in assigned([statement]) & self.variables.keys():
            self.variables[name] = self._carried(self.variables[name], statement)
        self._loops = self._loops[:-1]

    def _counter(self, call: Call, loop: ast.For) -> Term:
        loops = frozenset(self._loops)
        if not call.name.endswith("range") or call.keywords.keys() & {"arg1", "arg2", "step"}:
            return self._opaque(None, *call.values, is_tile=True, loops=loops)
        given = [0, *call.args] if len(call.args) == 1 else call.args
        bounds = list(map(self._term, [*given, 1][:3]))
        dtype = promoted(bounds)
        dtype = "int32" if dtype == NUMBER and call.name != "static_range" else dtype
        return self._opaque(dtype, *bounds, op="counter", value=loop, loops=loops)

    def _enter(self, function: Function, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        outer, self._visit = self._visit, Visit(function)
        self.visits.append(self._visit)
        result = self.enter(function, args, keywords)
        self._visit = outer
        return result

    def _passed(self, value: Any) -> Any:
        """Another caller may give a helper anything of this type."""
        if type(value) is tuple:
            return tuple(map(self._passed, value))
        term = self._term(value)
        return term if term.op == "name" else self._opaque(term.dtype, term, op="argument")

    def describe(self, expression: ast.expr) -> Any:
        match expression:
            case ast.Constant(value=value):
                return self._term(value)
            case ast.Name(id=name):
                found = self.function.scope.lookup(name)
                if found is UNKNOWN:
                    return self._parameter(name)
                return self._named(self._term(found), expression)
            case ast.Attribute(value=inner, attr=name):
                return self._named(self._attribute(self._value(inner), name), expression)
            case ast.Subscript(value=inner, slice=index):
                owner, spelled = self._value(inner), ast.unparse(index).strip("()")
                if owner.is_tile and set(spelled.split(", ")) <= {":", "None"}:
                    return self._step("shaped", owner.dtype, owner, value=spelled)
                return self._opaque(None, owner, is_tile=owner.is_tile or "None" in spelled)
            case ast.BinOp(left, op, right):
                return self._operated(type(op), self._value(left), self._value(right))
            case ast.Compare(left, [op], [right]) if isinstance(op, _ORDERINGS):
                sides = self._value(left), self._value(right)
                return self._step("compare", "bool", *sides, value=type(op))
            case ast.UnaryOp(op=ast.USub(), operand=inner):
                term = self._value(inner)
                if term.literal is not None:
                    return self._term(-term.literal)
                return self._step("neg", promoted([term]), term)
            case ast.Call():
                call = self.read_call(expression)
                if helper := self.function.calls.get(expression):
                    given = _defaults(helper, len(call.args)) | call.keywords
                    keywords = {name: self._passed(each) for name, each in given.items()}
                    result = self._enter(helper, list(map(self._passed, call.args)), keywords)
                    return self._passed(result)
                return self._called(call, expression)
        children = (c for c in ast.iter_child_nodes(expression) if isinstance(c, ast.expr))
        return self._opaque(None, *map(self.evaluate, children))

    def _named(self, term: Term, syntax: ast.expr) -> Term:
        """A form must stay right if someone edits a constant, so it keeps that constant's name."""
        is_number = term.literal is not None
        return self._step("named", NUMBER, term, value=ast.unparse(syntax)) if is_number else term

    def _attribute(self, owner: Term, name: str) -> Term:
        if owner.op == "name" and name != "element_ty":
            return self._term(attribute(owner.value, name))
        if name == "dtype" and owner.dtype:
            return Term("name", None, value=TritonName(owner.dtype), guesses=owner.guesses)
        if name == "element_ty" and isinstance(owner.value, TritonName):
            return replace(owner, value=TritonName(owner.value.leaf.lstrip("*")))
        return self._opaque(None, *([owner] if name == "T" else []))

    def _operated(self, operator: type, left: Term, right: Term) -> Term:
        op = _OPERATORS.get(operator)
        if op == "add" and right.is_pointer:
            left, right = right, left
        if op in ("add", "sub") and left.is_pointer:
            offset = self._step("offset", left.dtype, left, right, value=op)
            return replace(offset, guesses=left.guesses)
        if left.literal is not None and right.literal is not None:
            with suppress(KeyError):
                return self._term(_folded(operator, left.literal, right.literal))
        if op is None:
            return self._opaque(None, left, right)
        are_masks = op in ("and", "or") and left.dtype == right.dtype == "bool"
        return self._step(op, "bool" if are_masks else promoted([left, right]), left, right)

    def _accessed(self, call: Call, syntax: ast.Call) -> Term:
        is_load = call.name == "load"
        address = self._term(call.given(0, "pointer"))
        mask = call.given(1 if is_load else 2, "mask")
        value = (
            call.given(2, "other") if is_load else call.given(1, "value", call.keywords.get("val"))
        )
        mask, value = (None if each is None else self._term(each) for each in (mask, value))
        self._visit.accesses.append(Access(syntax, call.name, address, mask, value, self._loops))
        operands = [term for term in (address, mask, value) if term]
        self._used.update(term for term in operands if term is value or not term.is_regular)
        dtype = address.dtype[1:] if address.dtype and address.is_pointer else None
        loops = frozenset[ast.stmt]().union(*(term.loops for term in operands))
        is_tile = address.is_tile or not address.is_pointer
        return Term("load", dtype, tuple(operands), syntax, is_tile, loops, address.guesses)

    def _cast(self, term: Term, dtype: Any) -> Term:
        named = dtype.value if isinstance(dtype, Term) and dtype.op == "name" else None
        if not isinstance(named, TritonName):
            return self._opaque(None, term)
        cast = self._step("cast", named.leaf, term)
        return cast if cast.guesses == dtype.guesses else replace(cast, guesses=dtype.guesses)

    def _called(self, call: Call, syntax: ast.Call) -> Term:
        name, terms = call.name, list(map(self._term, call.args))
        first = terms[0] if terms else self._term(next(iter(call.keywords.values()), UNKNOWN))
        match name, len(terms):
            case _ if name in ("load", "store") or name.startswith("atomic_"):
                return self._accessed(call, syntax)
            case "program_id" | "num_programs", _ if first.literal is not None:
                return self._step(name, "int32", value=first.literal)
            case "arange", 2:
                lanes = self._step("lanes", "int32", *terms, is_tile=True)
                return replace(lanes, guesses=frozenset()) if lanes.guesses else lanes
            case "to" | "cast", 1 | 2 if call.keywords.keys() <= {"dtype"}:
                return self._cast(first, call.given(1, "dtype"))
            case "pointer_type", 1 if isinstance(first.value, TritonName):
                return replace(first, value=TritonName(f"*{first.value.leaf}"))
            case "minimum" | "maximum", 2 if not call.keywords:
                return self._step(name, promoted(terms), *terms)
            case "min" | "max", 2 if call.is_pythons:
                return self._step(f"{name}imum", promoted(terms), *terms)
            case "min" | "max" | "sum", 1 | 2 if call.keywords.keys() <= {"axis", "keep_dims"}:
                return self._opaque(promoted([first]), first, op=name)
            case "where", 3:
                return self._step("where", promoted(terms[1:]), *terms)
            case "cdiv", 2:
                return self._step("cdiv", promoted(terms), *terms)
            case "zeros" | "full", _:
                made = self._opaque(None, *call.values, is_tile=True)
                return self._cast(made, call.given(1 + (name == "full"), "dtype"))
            case _ if name in _HINTS:
                return first
            case _ if name in _RESHAPING:
                return self._opaque(first.dtype, first, op="shaped", is_tile=True)
        return self._opaque(None, *call.values, is_tile=True, loops=frozenset(self._loops))
