"""The `try` statements around a graph's ops. Dynamo drops them, since it cannot see data."""

import ast
import builtins
import functools
import linecache
import re
from collections.abc import Iterator

from torch import fx

from autoselect.core.callers import LIBRARIES
from autoselect.region import graph

#: What torch's ops raise, and Python's on numbers that vary. A checkpoint ends its recomputation
#: with an exception of another kind.
OPS_ERRORS = (
    RuntimeError,
    IndexError,
    ValueError,
    AssertionError,
    ZeroDivisionError,
    OverflowError,
)
_FRAME = re.compile(r'File "(.+?)", line (\d+)')


def _may_catch_an_ops_error(kinds: ast.expr | None) -> bool:
    if isinstance(kinds, ast.Tuple):
        return any(map(_may_catch_an_ops_error, kinds.elts))
    kind = getattr(builtins, kinds.id, None) if isinstance(kinds, ast.Name) else None
    return not isinstance(kind, type) or any(issubclass(error, kind) for error in OPS_ERRORS)


def _handles(statement: ast.Try | ast.With, counts_finally: bool) -> bool:
    if isinstance(statement, ast.With):
        return any("suppress" in ast.unparse(item) for item in statement.items)
    catches = any(_may_catch_an_ops_error(handler.type) for handler in statement.handlers)
    return catches or (counts_finally and bool(statement.finalbody))


@functools.lru_cache(maxsize=64)
def _handled_lines(source: str, counts_finally: bool) -> list[range]:
    try:
        statements = ast.walk(ast.parse(source))
    except SyntaxError:  # The file has been edited since it was imported.
        return []
    return [
        range(each.lineno, (each.body[-1].end_lineno or each.lineno) + 1)
        for each in statements
        if isinstance(each, ast.Try | ast.With) and _handles(each, counts_finally)
    ]


def handled_lines(module: fx.GraphModule, counts_finally: bool) -> Iterator[str]:
    """The lines that run one of its ops, and would see that op's error."""
    steps = (node for node in graph.nodes_within(module) if node.op.startswith("call_"))
    frames = {frame for node in steps for frame in _FRAME.findall(node.stack_trace or "")}
    for file, line in sorted(frames):
        source = "" if file.startswith(LIBRARIES) else "".join(linecache.getlines(file))
        if any(int(line) in lines for lines in _handled_lines(source, counts_finally)):
            yield f"{file}:{line}"
