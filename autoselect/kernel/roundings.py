"""Which expressions feed an integer cast or a rounding, where one ULP can change a whole unit."""

import ast
from collections.abc import Collection, Iterator

from autoselect.formula.scope import Scope, TritonName, resolve
from autoselect.kernel.values import INTEGER, called_name, named_kind

_ROUNDINGS = ("floor", "ceil", "round", "rint", "llrint", "llround", "nearbyint", "trunc")
# Past these, one value's last bit no longer decides the integer.
_BOUNDARIES = ("load", "dot")


def _contributors(expression: ast.AST, scope: Scope) -> Iterator[ast.AST]:
    yield expression
    if not (isinstance(expression, ast.Call) and called_name(expression, scope) in _BOUNDARIES):
        for child in ast.iter_child_nodes(expression):
            yield from _contributors(child, scope)


def _names(nodes: Iterator[ast.AST] | Collection[ast.AST]) -> set[str]:
    return {node.id for node in nodes if isinstance(node, ast.Name)}


def _assignments(function: ast.FunctionDef) -> list[tuple[set[str], ast.AST]]:
    """The names that each statement sets, and the syntax that they come from."""
    found: list[tuple[set[str], ast.AST]] = []
    for node in ast.walk(function):
        if isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign) and node.value:
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            source = node if isinstance(node, ast.AugAssign) else node.value
            found.append((_names([n for target in targets for n in ast.walk(target)]), source))
    return found


def _rounded_arguments(
    call: ast.Call, scope: Scope, pointers: set[str], dtypes: Collection[str]
) -> list[ast.expr]:
    name = called_name(call, scope)
    arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
    receiver = [call.func.value] if isinstance(call.func, ast.Attribute) else []
    if name in _ROUNDINGS or "2int" in name:
        return arguments + receiver
    if name in ("to", "cast"):
        is_a_method = not isinstance(resolve(call.func, scope), TritonName)
        targets = arguments if is_a_method or not call.args else arguments[1:]
        if any(
            named_kind(resolve(t, scope)) == INTEGER or _names(ast.walk(t)) & {*dtypes}
            for t in targets
        ):
            return arguments + receiver
    if name == "store" and arguments and _names(_contributors(arguments[0], scope)) & pointers:
        return arguments[1:2] + [k.value for k in call.keywords if k.arg == "value"]
    return []


def _is_exact_step(node: ast.AST) -> bool:
    """A remainder, or a test for one number. The last bit does not decide 0 or infinity."""
    match node:
        case ast.BinOp(op=ast.Mod()):
            return True
        case ast.Compare(ops=[ast.Eq() | ast.NotEq()], comparators=[ast.Constant(value=number)]):
            return isinstance(number, int | float) and number != 0
    return False


def feeding_roundings(
    function: ast.FunctionDef,
    scope: Scope,
    integer_parameters: Collection[str],
    also: Collection[ast.AST],
) -> set[ast.AST]:
    """By name and regardless of order, so it errs towards too many.

    `integer_parameters` are pointers to integers, or integer dtypes. `also` is syntax already
    known to be rounded, such as the arguments of a helper that rounds them.
    """
    assignments = _assignments(function)
    pointers = set(integer_parameters)
    for _ in assignments:
        pointers.update(
            *(
                names
                for names, source in assignments
                if _names(_contributors(source, scope)) & pointers
            )
        )
    pending = [*also, *filter(_is_exact_step, ast.walk(function))]
    for call in (node for node in ast.walk(function) if isinstance(node, ast.Call)):
        pending += _rounded_arguments(call, scope, pointers, integer_parameters)
    feeding: set[ast.AST] = set()
    while pending:
        if (expression := pending.pop()) not in feeding:
            reached = list(_contributors(expression, scope))
            feeding.update(reached)
            pending += [source for names, source in assignments if names & _names(reached)]
    return feeding
