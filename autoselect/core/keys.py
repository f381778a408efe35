"""The circumstances of a selection, under which its decision is stored."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from autoselect.core.digest import digest

#: The parts of a toolchain that say how we built, launched and judged a kernel. A release can
#: change them.
BUILD_FIELDS = ("build", "launch", "gate")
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
    def id(self) -> str:
        """Stored decisions are found by this, so its recipe may not change."""
        names = [self.subject, self.kind, self.device, self.dtype, self.size, self.tolerance]
        return digest(names, self.source, dict(self.toolchain))

    @property
    def id_across_builds(self) -> str:
        toolchain = {name: v for name, v in self.toolchain.items() if name not in BUILD_FIELDS}
        return replace(self, toolchain=toolchain).id
