"""Learns each site's dtypes from Triton itself. A site in a dead branch is never reported."""

import ast
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from autoselect import triton_internals
from autoselect.dtypes import FLOATS
from autoselect.errors import UnsupportedError
from autoselect.kernel.document import Document, Edit
from autoselect.kernel.replacement import Rewrite, innermost_first, operand_texts
from autoselect.kernel.sites import Spot
from autoselect.kernel.values import NUMBER

_SHORT_NAMES = {name: form.short for name, form in FLOATS.items()}
_SHORT_NAMES |= {name: name for name in (NUMBER, "int1", "int32", "int64")}
_BY_SHORT_NAME = {short: name for name, short in _SHORT_NAMES.items()}


@dataclass(frozen=True)
class Signature:
    operands: tuple[str, ...]
    result: str

    @property
    def is_float(self) -> bool:
        tensors = set(self.operands) - {NUMBER}
        return bool(tensors) and {*tensors, self.result} <= FLOATS.keys()

    @property
    def probed(self) -> list[str]:
        """A number takes the type of the tensor beside it."""
        tensor = next(dtype for dtype in self.operands if dtype != NUMBER)
        return [tensor if dtype == NUMBER else dtype for dtype in self.operands]

    def __str__(self) -> str:
        *operands, result = (_SHORT_NAMES.get(x, x) for x in (*self.operands, self.result))
        return result if set(operands) == {result} else f"{'/'.join(operands)}>{result}"

    @classmethod
    def parse(cls, text: str, arity: int) -> "Signature":
        operands, _, result = text.rpartition(">")
        names = [
            _BY_SHORT_NAME.get(n, "")
            for n in (*(operands.split("/") if operands else [result] * arity), result)
        ]
        signature = cls(tuple(names[:-1]), names[-1])
        if len(signature.operands) != arity or not all(names):
            raise UnsupportedError(f"{text} does not name a site's dtypes")
        return signature


def _dtype(value: Any) -> str:
    name = str(getattr(value, "dtype", NUMBER))
    return _BY_SHORT_NAME.get(name, name)


def observe(
    sites: Sequence[Spot], trace: Callable[[Mapping[Document, Rewrite]], object]
) -> dict[Spot, set[Signature]]:
    """`trace` compiles or interprets the kernel with some edits, by which every site reports."""
    seen: dict[Spot, set[Signature]] = {}

    @triton_internals.as_builtin
    def report(number: Any, result: Any, *operands: Any) -> Any:
        signature = Signature(tuple(map(_dtype, operands)), _dtype(result))
        seen.setdefault(sites[getattr(number, "value", number)], set()).add(signature)
        return result

    rewrites: dict[Document, Rewrite] = {}
    for site in innermost_first(sites):
        document = site.document
        rewrite = rewrites.setdefault(document, Rewrite(document, imports={"report_site": report}))
        rewrite.edited.append(site.syntax)
        edits = rewrite.edits
        if isinstance(site.syntax, ast.AugAssign):
            written = next((e.text for e in reversed(edits) if e.span == site.span), "")
            source = document.edited(edits, document.span(site.syntax.value))
            value = ast.parse(f"({source})", mode="eval").body
            whole = ast.unparse(ast.BinOp(site.syntax.target, site.syntax.op, value))
            written = written.removeprefix(site.prefix) or whole
        else:
            written = document.edited(edits, site.span)
        arguments = ", ".join([str(sites.index(site)), written, *operand_texts(site, [])])
        edits.append(Edit(site.span, f"{site.prefix}report_site({arguments})"))
    trace(rewrites)
    return seen
