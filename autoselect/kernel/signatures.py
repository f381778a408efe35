"""Learns each site's dtypes from Triton itself. A site in a dead branch is never reported."""

import ast
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from autoselect import triton_internals
from autoselect.dtypes import FLOATS, short_name
from autoselect.errors import UnsupportedError
from autoselect.kernel import live
from autoselect.kernel.document import Document, Edit
from autoselect.kernel.replacement import Rewrite, innermost_first, operand_texts
from autoselect.kernel.sites import Function, Site

NUMBER = "number"
_BY_SHORT_NAME = {form.short: name for name, form in FLOATS.items()} | {NUMBER: NUMBER}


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
        if set(self.operands) == {self.result}:
            return short_name(self.result)
        return f"{'/'.join(map(short_name, self.operands))}>{short_name(self.result)}"

    @classmethod
    def parse(cls, text: str, arity: int) -> "Signature":
        operands, _, result = text.rpartition(">")
        names = [
            _BY_SHORT_NAME.get(n, "")
            for n in (*(operands.split("/") if operands else [result] * arity), result)
        ]
        signature = cls(tuple(names[:-1]), names[-1])
        if len(signature.operands) != arity or not signature.is_float:
            raise UnsupportedError(f"{text} does not name a site's dtypes")
        return signature


def _dtype(value: Any) -> str:
    name = str(getattr(value, "dtype", NUMBER))
    return _BY_SHORT_NAME.get(name, name)


def observe(
    functions: Sequence[Function], sites: Sequence[Site], trace: Callable[[Any], object]
) -> dict[Site, set[Signature]]:
    """`trace` compiles or interprets a copy of the kernel in which every site reports."""
    seen: dict[Site, set[Signature]] = {}

    @triton_internals.as_builtin
    def report(number: Any, result: Any, *operands: Any) -> Any:
        signature = Signature(tuple(map(_dtype, operands)), _dtype(result))
        seen.setdefault(sites[getattr(number, "value", number)], set()).add(signature)
        return result

    rewrites: dict[Document, Rewrite] = {}
    for site in innermost_first(sites):
        document = site.document
        edits = rewrites.setdefault(
            document, Rewrite(document, imports={"report_site": report})
        ).edits
        if isinstance(site.syntax, ast.AugAssign):
            value = ast.parse(
                f"({document.edited(edits, document.span(site.syntax.value))})", mode="eval"
            ).body
            written = ast.unparse(ast.BinOp(site.syntax.target, site.syntax.op, value))
        else:
            written = document.edited(edits, site.span)
        arguments = ", ".join([str(sites.index(site)), written, *operand_texts(site, [])])
        edits.append(Edit(site.span, f"{site.prefix}report_site({arguments})"))
    # A name never used before, because a kernel from Triton's cache would report nothing.
    trace(live.build(functions, rewrites, f"probe_{secrets.token_hex(6)}"))
    return seen
