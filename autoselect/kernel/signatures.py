"""Learns each site's dtypes from Triton itself. A site in a dead branch is never reported."""

import ast
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from autoselect.core import triton_internals
from autoselect.core.dtypes import FLOATS, NUMBER
from autoselect.core.errors import UnsupportedError
from autoselect.kernel.chains import Chain
from autoselect.kernel.document import Document, Edit
from autoselect.kernel.replacement import innermost_first, operand_texts
from autoselect.kernel.rewrites import Rewrite
from autoselect.kernel.sites import Spot
from autoselect.selection.recipe import Pick

_LONG_NAMES = {form.short: name for name, form in FLOATS.items()}


@dataclass(frozen=True)
class Signature:
    operands: tuple[str, ...]
    result: str
    shapes: tuple[tuple[int, ...], ...] = field(default=(), compare=False)

    @property
    def is_float(self) -> bool:
        tensors = set(self.operands) - {NUMBER}
        return bool(tensors) and {*tensors, self.result} <= FLOATS.keys()

    @property
    def probed(self) -> list[str]:
        """A number takes the type of the tensor beside it."""
        tensor = next(dtype for dtype in self.operands if dtype != NUMBER)
        return [tensor if dtype == NUMBER else dtype for dtype in self.operands]

    @property
    def dtypes(self) -> tuple[str, ...]:
        """As a pick holds them."""
        return (
            (self.result,) if set(self.operands) == {self.result} else (*self.operands, self.result)
        )

    @classmethod
    def of(cls, pick: Pick, arity: int) -> "Signature":
        dtypes = pick.dtypes * (arity + 1) if len(pick.dtypes) == 1 else pick.dtypes
        if len(dtypes) != arity + 1 or not set(dtypes) <= {*FLOATS, NUMBER, "int32", "int64"}:
            raise UnsupportedError(f"{pick.place} does not name a site's dtypes")
        return cls(dtypes[:-1], dtypes[-1])


def _dtype(value: Any) -> str:
    name = str(getattr(value, "dtype", NUMBER))
    return _LONG_NAMES.get(name, name)


def _shape(value: Any) -> tuple[int, ...]:
    return tuple(int(getattr(size, "value", size)) for size in getattr(value, "shape", ()))


def _operands(rewrite: Rewrite, site: Spot) -> list[str]:
    if not isinstance(site, Chain):
        return operand_texts(site, [])
    for leaf in (leaf for leaf in site.leaves if not leaf.lasts):
        rewrite.insert_before(leaf.statement, f"{leaf.spare_name} = {leaf.text}")
    return [leaf.text if leaf.lasts else leaf.spare_name for leaf in site.leaves]


def observe(
    sites: Sequence[Spot], trace: Callable[[Mapping[Document, Rewrite]], object]
) -> dict[Spot, set[Signature]]:
    """`trace` compiles or interprets the kernel with some edits, by which every site reports."""
    seen: dict[Spot, set[Signature]] = {}

    @triton_internals.as_builtin
    def report(number: Any, result: Any, *operands: Any) -> Any:
        signature = Signature(
            tuple(map(_dtype, operands)), _dtype(result), tuple(map(_shape, operands))
        )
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
        arguments = ", ".join([str(sites.index(site)), written, *_operands(rewrite, site)])
        edits.append(Edit(site.span, f"{site.prefix}report_site({arguments})"))
    trace(rewrites)
    return seen
