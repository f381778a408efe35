"""What the outcome of a test shows of the variables in it."""

import ast
from dataclasses import replace

from autoselect.tools.advice.host import tensors, values
from autoselect.tools.advice.host.expressions import Evaluator, positive
from autoselect.tools.advice.host.values import Number, Tensor, Variables
from autoselect.tools.advice.stated import Type

# Any other call may give another result the next time.
_REPEATABLE = ("len", "size", "stride", "numel", "dim", "is_contiguous", "isinstance")
_MAX_RANK = 8


def _tensor(name: str, variables: Variables) -> Tensor:
    return tensors.as_tensor(variables.get(name))


def _equal(subject: ast.expr, value: object, variables: Variables) -> Variables:
    match subject, value:
        case ast.Attribute(ast.Name(name), "dtype"), Type() as dtype:
            return {name: replace(_tensor(name, variables), dtype=dtype)}
        case (
            ast.Attribute(ast.Name(name), "ndim") | ast.Call(ast.Attribute(ast.Name(name), "dim")),
            int(rank),
        ) if 0 < rank <= _MAX_RANK:
            return {name: tensors.with_rank(_tensor(name, variables), rank)}
        case ast.Call(ast.Attribute(ast.Name(name), "stride"), [axis]), 1:
            tensor = _tensor(name, variables)
            if ast.unparse(axis) in ("-1", str(len(tensor.shape or ()) - 1)):
                return {name: replace(tensor, has_unit_stride=True)}
        case ast.Name(name), int(number) if values.as_number(variables.get(name)).kind is int:
            return {name: int(number)}
    return {}


def _shown(test: ast.expr, holds: bool, variables: Variables, evaluator: Evaluator) -> Variables:
    match test:
        case ast.Call(ast.Attribute(ast.Name(name), "is_contiguous"), [], []) if holds:
            dense = replace(_tensor(name, variables), is_contiguous=True, has_unit_stride=True)
            return {name: dense}
        case ast.Compare(left, [ast.Eq() | ast.Is(), *chained], others) if holds:
            sides = [left, *others][: None if all(isinstance(o, ast.Eq) for o in chained) else 2]
            known = [evaluator.value(side, variables) for side in sides]
            pairs = (_equal(side, value, variables) for side in sides for value in known)
            return {name: value for pair in pairs for name, value in pair.items()}
        case ast.Compare(left, [ast.Lt() | ast.LtE()], [right]):
            less, more = (left, right) if holds else (right, left)
            if isinstance(less, ast.Name) and isinstance(old := variables.get(less.id), Number):
                capped = values.as_number(
                    values.extreme(True, [old, evaluator.value(more, variables)])
                )
                return {less.id: replace(old, size=capped.size)}
        case ast.Name(name) if values.as_number(variables.get(name)).kind is bool:
            return {name: holds}
    return {}


def assuming(
    test: ast.expr, outcome: bool, variables: Variables, evaluator: Evaluator
) -> Variables:
    plain, key, agrees = positive(test)
    holds = outcome == agrees
    if isinstance(plain, ast.BoolOp) and holds == isinstance(plain.op, ast.And):
        for part in plain.values:
            variables = assuming(part, holds, variables, evaluator)
    shown = _shown(plain, holds, variables, evaluator)
    called = (node.func for node in ast.walk(plain) if isinstance(node, ast.Call))
    is_repeatable = all(getattr(f, "attr", getattr(f, "id", "")) in _REPEATABLE for f in called)
    own = {name: value for name, value in shown.items() if name in variables}
    return variables | own | ({key: holds} if is_repeatable else {})


def is_on_a_dtype(test: ast.expr) -> bool:
    words = (getattr(node, "attr", getattr(node, "id", "")) for node in ast.walk(test))
    return any("dtype" in word or word in ("element_size", "itemsize") for word in words)
