"""The circumstances of a selection, under which its decision is stored."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from autoselect.core.digest import digest

#: The parts of a toolchain that say how we built, launched and judged a kernel. A release can
#: change them.
BUILD_FIELDS = ("build", "launch", "gate")
_TOOLCHAIN_MARKS = {"cpu": "compiler", "cuda": "cuda", "npu": "cann"}
Kind = Literal["op", "region", "kernel"]


@dataclass(frozen=True)
class Key:
    """`size` is a bucket or an exact shape; `source` digests the code that is chosen between.

    Where the code to beat is another compiler's, `compiler` names it, and so does `size`.
    """

    subject: str
    kind: Kind
    device: str
    dtype: str
    size: str
    tolerance: str
    source: str
    toolchain: Mapping[str, str]
    compiler: str | None = field(default=None, kw_only=True, repr=False)

    @property
    def incumbent(self) -> str:
        return self.compiler or ("original" if self.kind == "kernel" else "torch")

    @property
    def device_type(self) -> str | None:
        """None for Triton's interpreter."""
        return next(
            (kind for kind, mark in _TOOLCHAIN_MARKS.items() if mark in self.toolchain), None
        )

    @property
    def id(self) -> str:
        """Stored decisions are found by this, so its recipe may not change."""
        names = [self.subject, self.kind, self.device, self.dtype, self.size, self.tolerance]
        return digest(names, self.source, dict(self.toolchain))

    @property
    def id_across_builds(self) -> str:
        toolchain = {name: v for name, v in self.toolchain.items() if name not in BUILD_FIELDS}
        return replace(self, toolchain=toolchain).id


_ACCESSES = {
    "full": "a whole tensor",
    "row": "one value for each row",
    "column": "one value for each column",
    "scalar": "a tensor of one value",
    "number": "a number",
}
_ACCESS = "|".join(_ACCESSES)


def size_in_words(size: str) -> str:
    """A key's `size` is terse, and stored decisions are found by its very text."""

    def operands(found: re.Match[str]) -> str:
        *others, last = (_ACCESSES[access] for access in found[1].split(", "))
        return f", from {', '.join(others)}{' and ' if others else ''}{last}"

    size = re.sub(r"^up to \d+", r"\g<0> elements", size)
    size = re.sub(r" on \d+ levels", ", with rows that are unevenly spaced", size)
    return re.sub(rf" \(((?:{_ACCESS})(?:, (?:{_ACCESS}))*)\)", operands, size)
