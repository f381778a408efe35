"""A stretch of a kernel whose other form is ready as text: integer arithmetic, or a load."""

import ast
import re
import textwrap
from dataclasses import dataclass

from autoselect.formula.scope import Scope
from autoselect.kernel.document import Document, Span
from autoselect.kernel.functions import SIMPLE_STATEMENTS
from autoselect.kernel.rewrites import Rewrite
from autoselect.kernel.sites import Spot

#: In such a text this comes before `tl` and a helper's name, which the file may have to rename.
MARK = "autoselect__"
TL = f"{MARK}tl"
_HELPERS = {
    "magnitude": '''(x):
    """More than any |x| of a signed integer. In float32, products of such bounds cannot wrap."""
    if x is None:
        size = 0.0
    elif tl.where(True, x, x).dtype.is_int_signed():
        size = tl.abs(tl.cast(x, tl.float32))
        if len(size.shape) > 0:
            size = tl.max(size)
    else:
        size = float("inf")
    return size + 1
''',
    "remainder": '''(a, b):
    """a % b in vector instructions. On an A3, an int32 `a` must be below 2^24 in size."""
    return a - a // b * b
''',
    "low_bits": '''(a, bits):
    """a % (bits + 1) in vector instructions, where that divisor is a power of two."""
    return tl.where(a < 0, -(-a & bits), a & bits)
''',
    "load_by_window": '''(base, indices, mask, other):
    """tl.load(base + indices, mask, other), in one piece if the indices lie close together."""
    wanted = True if mask is None else mask
    lanes, narrow = tl.arange(0, indices.shape[0]), indices.to(tl.int32)
    size = tl.max(tl.where(wanted, tl.abs(indices.to(tl.float32)), 0.0), 0)
    first = tl.min(tl.where(wanted, narrow, 2**24), 0)
    last = tl.max(tl.where(wanted, narrow, -(2**24)), 0)
    if (size < 2**24) & (last - first < indices.shape[0]):
        window = tl.load(base + first + lanes, mask=lanes < tl.maximum(last - first + 1, 0))
        picks = tl.where(wanted, narrow - first, 0)
        if window.dtype == tl.int32:  # The A3 gathers only floats.
            window = window.to(tl.float32, bitcast=True)
        values = tl.gather(window, picks, 0).to(base.dtype.element_ty, bitcast=True)
        values = tl.where(wanted, values, tl.cast(other, values.dtype))
    else:  # autoselect: keep
        values = tl.load(base + indices, mask=wanted, other=other)
    return values
''',
}


@dataclass(frozen=True, eq=False, kw_only=True)
class Passage(Spot):
    label: str
    whole: Span
    #: Those that it spans, if it is not an expression.
    statements: tuple[ast.stmt, ...]

    @property
    def name(self) -> str:
        return self.label

    @property
    def span(self) -> Span:
        return self.whole

    def displaces(self, other: Spot) -> bool:
        touched = [*other.replaced, *map(other.document.span, getattr(other, "statements", ()))]
        return any(start < self.whole[1] and self.whole[0] < end for start, end in touched)


def passage_at(document: Document, span: Span, label: str) -> Passage:
    nodes = (n for n in ast.walk(document.module) if isinstance(n, ast.stmt | ast.Call))
    inside = [n for n in nodes if span[0] <= document.span(n)[0] and document.span(n)[1] <= span[1]]
    statements = tuple(node for node in inside if isinstance(node, ast.stmt))
    return Passage(
        document=document,
        syntax=min(statements or inside, key=lambda node: document.span(node)[0]),
        operands=[],
        stands_alone=True,
        prefix="",
        promises=frozenset(),
        label=label,
        whole=span,
        statements=tuple(s for s in statements if isinstance(s, SIMPLE_STATEMENTS)),
    )


def spelled_out(text: str, rewrite: Rewrite, scope: Scope) -> str:
    """With the file's own name for `tl`, and with the helpers that it calls defined."""
    tl = rewrite.language(scope)

    def name(marked: re.Match[str]) -> str:
        if marked[0] == TL:
            return tl
        source = textwrap.dedent(_HELPERS[marked[1]]).replace("tl.", f"{tl}.")
        return rewrite.helper(marked[1], source, scope)

    return re.sub(rf"{MARK}(\w+)", name, text)
