"""Loads through indices that lie close together. The A3 takes them one element at a time."""

import ast
from collections.abc import Iterator

from autoselect.core.dtypes import FLOATS, NUMBER
from autoselect.kernel.document import Edit
from autoselect.kernel.passages import MARK
from autoselect.kernel.term_reading import Access, Visit
from autoselect.kernel.terms import Term

_KEEP_CLOSENESS = ("cast", "shaped", "argument", "either", "unsure", "minimum", "maximum", "where")


def _are_close(index: Term, depth: int = 0) -> bool:
    """Neighbours share a quotient, and remainders stay within their divisor."""
    tiles = [arg for arg in index.args[index.op == "where" :] if arg.is_tile]
    if index.op in ("div", "shr", "mod"):
        return not index.args[1].is_tile
    # A literal factor or a stride would spread them out.
    is_scaled = index.op == "mul" and len(tiles) == 1
    if is_scaled and not any(arg.dtype == NUMBER and arg.literal is None for arg in index.args):
        return False
    is_followed = is_scaled or index.op in (*_KEEP_CLOSENESS, "add", "sub", "offset")
    return (
        is_followed and bool(tiles) and depth < 12 and all(_are_close(t, depth + 1) for t in tiles)
    )


def would_serve(access: Access) -> bool:
    return access.name == "load" and not access.address.is_regular and _are_close(access.address)


def _summands(expression: ast.expr) -> Iterator[ast.expr]:
    if isinstance(expression, ast.BinOp) and isinstance(expression.op, ast.Add):
        yield from _summands(expression.left)
        yield expression.right
    else:
        yield expression


def written(access: Access, visit: Visit) -> Edit | None:
    """None unless it is a plain load of a base plus one tile of indices."""
    call, document = access.call, visit.function.document
    given = dict(zip(("pointer", "mask", "other"), call.args, strict=False))
    given |= {str(keyword.arg): keyword.value for keyword in call.keywords}
    if call.args[3:] or not {"pointer"} <= given.keys() <= {"pointer", "mask", "other"}:
        return None
    summands = list(_summands(given["pointer"]))
    tiles = [each for each in summands if visit.of[each].is_tile]
    has_type = str(access.address.dtype).lstrip("*") in (*FLOATS, "int32")
    is_exact = not access.value or (
        access.value.op == "constant" and access.value.value in (0, 1, -1)
    )
    if len(tiles) != 1 or not (visit.of[tiles[0]].is_integer and has_type and is_exact):
        return None
    if document.is_kept(call) or document.has_comment_inside(call):
        return None
    base = [each for each in summands if each is not tiles[0]]
    spelled = [
        " + ".join(
            f"({ast.unparse(e)})" if isinstance(e, ast.BinOp) else ast.unparse(e) for e in base
        ),
        ast.unparse(tiles[0]),
        ast.unparse(given.get("mask", ast.Constant(True))),
        ast.unparse(given.get("other", ast.Constant(0))),
    ]
    return Edit(document.span(call), f"{MARK}load_by_window({', '.join(spelled)})")
