"""Integer arithmetic that the A3 does one element at a time: `%`, and nearly all of it in int64.

The other form computes in int32, with `a - a // b * b` for a remainder.
"""

import ast
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from autoselect.core.dtypes import NUMBER
from autoselect.formula.scope import TritonName, resolve
from autoselect.kernel import promises
from autoselect.kernel.functions import SIMPLE_STATEMENTS, Function, assigned_value
from autoselect.kernel.sites import Spot, stands_alone
from autoselect.kernel.values import called_name

VARIANT = "vectorised"
_ARITHMETIC = (ast.Add, ast.Sub, ast.Mult, ast.FloorDiv, ast.Mod)
_ORDERINGS = (ast.Lt, ast.LtE, ast.Gt, ast.GtE, ast.Eq, ast.NotEq)
_ARITIES = {"minimum": 2, "maximum": 2, "sum": 1, "min": 1, "max": 1}
_MAX_OPERANDS = 16


@dataclass(frozen=True, eq=False, kw_only=True)
class IntegerSite(Spot):
    """An expression that may be such arithmetic. Only its operands' types will tell."""

    expression: ast.expr
    leaves: list[ast.expr]
    steps: list[ast.expr]
    #: Whether all that it divides is a `tl.arange`, which is far below 2^24.
    divides_only_lanes: bool

    @property
    def name(self) -> str:
        return "integers"

    @property
    def identity(self) -> list[object]:
        return [self.text, sorted(self.promises), self.divides_only_lanes]

    def _has(self, *operators: type) -> bool:
        return any(isinstance(getattr(step, "op", None), operators) for step in self.steps)

    def has_another_form(self, operands: Sequence[str], result: str) -> bool:
        are_integers = {*operands, result} <= {NUMBER, "int32", "int64", "int1"}
        is_slow = "int64" in operands or self._has(ast.Mod)
        return are_integers and is_slow and result != NUMBER and "int1" not in operands

    def unpromised(self, operands: Sequence[str]) -> str | None:
        """The promise that the other form needs, if the line does not make it."""
        narrows = "int64" in operands
        if self._has(ast.Mod, ast.FloorDiv) and (narrows or not self.divides_only_lanes):
            needed = promises.FITS_24_BITS
        else:
            needed = promises.FITS_INT32 if narrows else ""
        return needed if needed and needed not in self.promises else None

    def spelled(self, operands: Sequence[str]) -> str:
        """The other form, over operands that are int32 already."""
        given = dict(zip(self.leaves, operands, strict=True))

        def rebuilt(node: ast.expr) -> ast.expr:
            match node:
                case _ if node in given:
                    return ast.parse(f"({given[node]})", mode="eval").body
                case ast.BinOp(left=left, op=ast.Mod(), right=right):
                    a, b = rebuilt(left), rebuilt(right)
                    whole = ast.BinOp(ast.BinOp(a, ast.FloorDiv(), b), ast.Mult(), b)
                    return ast.BinOp(a, ast.Sub(), whole)
                case ast.BinOp(left=left, op=op, right=right):
                    return ast.BinOp(rebuilt(left), op, rebuilt(right))
                case ast.Compare(left=left, ops=ops, comparators=[right]):
                    return ast.Compare(rebuilt(left), ops, [rebuilt(right)])
                case ast.Call(func=func, args=args, keywords=keywords) if node in self.steps:
                    return ast.Call(func, list(map(rebuilt, args)), keywords)
            return node

        return ast.unparse(rebuilt(self.expression))


def _operands_of(node: ast.AST, function: Function) -> list[ast.expr]:
    """None for what is not a step of such arithmetic."""
    match node:
        case ast.BinOp(left=left, op=op, right=right) if isinstance(op, _ARITHMETIC):
            return [left, right]
        case ast.Call(func=func, args=args, keywords=keywords):
            called = resolve(func, function.scope)
            arity = _ARITIES.get(called.leaf, 0) if isinstance(called, TritonName) else 0
            is_plain = {keyword.arg for keyword in keywords} <= {"axis", "keep_dims"}
            return args[:arity] if is_plain and arity <= len(args) <= 2 else []
    return []


def _are_lanes(node: ast.expr, function: Function) -> bool:
    seen = set()
    while isinstance(node, ast.Subscript | ast.Name) and node not in seen:
        seen.add(node)
        inner = node.value if isinstance(node, ast.Subscript) else None
        node = inner or assigned_value(ast.unparse(node), function.definition) or node
    if not isinstance(node, ast.Call) or called_name(node, function.scope) != "arange":
        return False
    return bool(node.args) and ast.unparse(node.args[0]) == "0"


def _parts(root: ast.expr, function: Function) -> tuple[list[ast.expr], list[ast.expr]]:
    """Its steps and its leaves. A comparison can only be the last step."""
    pending = _operands_of(root, function)
    if isinstance(root, ast.Compare) and len(root.ops) == 1 and isinstance(root.ops[0], _ORDERINGS):
        pending = [root.left, *root.comparators]
    steps, leaves = [root], list[ast.expr]()
    while pending:
        node = pending.pop(0)
        inner = _operands_of(node, function)
        (steps if inner else leaves).append(node)
        pending[:0] = inner
    return steps, leaves


def _has_effects(expression: ast.expr, function: Function) -> bool:
    """A remainder's operands are written twice."""
    calls = [node for node in ast.walk(expression) if isinstance(node, ast.Call)]
    return any(c in function.calls or "atomic" in called_name(c, function.scope) for c in calls)


def _in_statement(statement: ast.stmt, function: Function) -> Iterator[IntegerSite]:
    document = function.document
    found: list[tuple[ast.AST, ast.AST]] = [
        (child, parent) for parent in ast.walk(statement) for child in ast.iter_child_nodes(parent)
    ]
    whole = None
    if isinstance(statement, ast.AugAssign) and isinstance(statement.target, ast.Name):
        whole = ast.BinOp(statement.target, statement.op, statement.value)
        found.insert(0, (whole, statement))
    for root, parent in found:
        if not isinstance(root, ast.expr):
            continue
        steps, leaves = _parts(root, function)
        if not 0 < len(leaves) <= _MAX_OPERANDS or _has_effects(root, function):
            continue
        divisions = [s for s in steps if isinstance(getattr(s, "op", 0), ast.Mod | ast.FloorDiv)]
        yield IntegerSite(
            document=document,
            syntax=statement if root is whole else root,
            operands=[document.span(leaf) for leaf in leaves],
            stands_alone=stands_alone(root, parent),
            prefix=f"{ast.unparse(leaves[0])} = " if root is whole else "",
            promises=promises.made_for(statement, document),
            expression=root,
            leaves=leaves,
            steps=steps,
            divides_only_lanes=all(
                _are_lanes(_operands_of(d, function)[0], function) for d in divisions
            ),
        )


def find_integer_sites(functions: Sequence[Function]) -> list[IntegerSite]:
    """Every expression that could be one, with the outer before the inner."""
    return [
        site
        for function in functions
        for statement in ast.walk(function.definition)
        if isinstance(statement, SIMPLE_STATEMENTS) and not function.document.is_kept(statement)
        for site in _in_statement(statement, function)
    ]
