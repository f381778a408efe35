"""The constexprs that choose a kernel's branches. Each has one value through a whole launch."""

import ast
import itertools
import math
from collections import Counter
from collections.abc import Mapping

from autoselect.kernel.functions import assigned, parameters_of

_MAX_CASES = 12
# Values that equal no literal: one that counts as true, and one that counts as false.
_ANY_OTHER, _ANY_OTHER_FALSE = object(), ()

Case = Mapping[str, object]


def constexprs_of(definition: ast.FunctionDef) -> set[str]:
    """Of its parameters, and only those that it never assigns."""
    declared = {p.arg for p in parameters_of(definition) if "constexpr" in ast.unparse(p)}
    return declared - assigned(definition.body)


def truth_of(test: ast.expr, values: Case) -> bool | None:
    """None if it depends on more than these."""
    match test:
        case ast.Name(id=name) if name in values:
            return bool(values[name])
        case ast.UnaryOp(op=ast.Not(), operand=inner):
            return None if (truth := truth_of(inner, values)) is None else not truth
        case ast.BoolOp(op=op, values=parts):
            truths, decisive = {truth_of(part, values) for part in parts}, isinstance(op, ast.Or)
            return decisive if decisive in truths else None if None in truths else not decisive
        case ast.Compare(ast.Name(id=name), [ast.Eq() | ast.NotEq() as op], [ast.Constant(value)]):
            return (values[name] == value) == isinstance(op, ast.Eq) if name in values else None
    return None


def _values_of(name: str, tests: list[ast.expr]) -> list[object]:
    """Any value that it can have decides the tests as one of these does."""
    comparisons = [n for test in tests for n in ast.walk(test) if isinstance(n, ast.Compare)]
    own = [n for n in comparisons if isinstance(n.left, ast.Name) and n.left.id == name]
    literals = [c.value for n in own for c in n.comparators if isinstance(c, ast.Constant)]
    is_a_flag = any(
        isinstance(n, ast.Name) and n.id == name and not any(n is each.left for each in own)
        for test in tests
        for n in ast.walk(test)
    )
    return [*dict.fromkeys(literals), _ANY_OTHER, *([_ANY_OTHER_FALSE] if is_a_flag else [])]


def cases(definition: ast.FunctionDef) -> list[Case]:
    """Every launch is like one of them. They hold the flags that are tested more than once."""
    nodes = list(ast.walk(definition))
    loops = (node for node in nodes if isinstance(node, ast.For | ast.While))
    repeated = [*nodes, *(node for loop in loops for node in ast.walk(loop))]
    tests = [node.test for node in repeated if isinstance(node, ast.If | ast.IfExp)]
    counts = Counter(n.id for test in tests for n in ast.walk(test) if isinstance(n, ast.Name))
    options: dict[str, list[object]] = {}
    for name, count in counts.most_common():
        if count > 1 and name in constexprs_of(definition):
            values = _values_of(name, tests)
            if math.prod(map(len, options.values())) * len(values) <= _MAX_CASES:
                options[name] = values
    return [dict(zip(options, each, strict=True)) for each in itertools.product(*options.values())]
