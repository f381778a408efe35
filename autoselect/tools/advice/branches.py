"""Values for a kernel's flags that between them reach most of its statements."""

import ast
import itertools
from collections.abc import Iterator, Sequence

from autoselect.kernel.flags import truth_of
from autoselect.tools.advice.stated import Stated
from autoselect.tools.advice.usage import Usage

_MAX_CASES = 4
_MAX_COMBINATIONS = 1024


def _reached(statements: Sequence[ast.stmt], values: Stated) -> Iterator[object]:
    for statement in statements:
        yield statement
        truth = truth_of(statement.test, values) if isinstance(statement, ast.If) else None
        if truth is not False:
            yield from _reached(getattr(statement, "body", []), values)
        if truth is not True:
            yield from _reached(getattr(statement, "orelse", []), values)


def cases(definition: ast.FunctionDef, usage: Usage, known: Stated) -> list[Stated]:
    options: dict[str, list[object]] = {}
    for name in (n for n in usage.parameters if n in usage.constexprs - usage.sizes - set(known)):
        if literals := usage.compared_with(name):
            options[name] = list(dict.fromkeys(literals))
            # One more reaches the `else`.
            options[name] += [max(literals) + 1] if {*map(type, literals)} == {int} else []  # type: ignore[type-var,operator]
        elif name in usage.flags:
            options[name] = [True, False]
    combinations = itertools.islice(itertools.product(*options.values()), _MAX_COMBINATIONS)
    candidates = [dict(zip(options, values, strict=True)) for values in combinations]
    reach = [
        {*_reached(definition.body, known | case)}
        | {pair for pair in case.items() if pair[0] in usage.flags_of_helpers}
        for case in candidates
    ]
    chosen: list[Stated] = []
    while len(chosen) < _MAX_CASES and (best := max(reach, key=len)):
        chosen.append(candidates[reach.index(best)])
        reach = [each - best for each in reach]
    return chosen
