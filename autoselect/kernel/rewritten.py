"""A candidate of a user's kernel: the kernel with some of its sites replaced."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from autoselect.core.digest import digest
from autoselect.kernel import live, replacement
from autoselect.kernel.devices import Device, Interpreter
from autoselect.kernel.functions import Function
from autoselect.kernel.replacement import Substitution
from autoselect.kernel.sites import Spot
from autoselect.selection.recipe import Candidate
from autoselect.selection.subject import Built


@dataclass(frozen=True, eq=False)
class Rewritten(Built):
    #: The jit function.
    kernel: Any
    formula: str
    patch: str


def rewritten(
    candidate: Candidate,
    substitutions: Mapping[Spot, Substitution],
    functions: Sequence[Function],
    source: str,
    device: Device | Interpreter,
) -> Rewritten:
    """`source` digests the kernel as it is written."""
    rewrites = replacement.rewrite(functions, substitutions, device.library_function)
    edits = {(file, edit.span): edit.text for file, r in rewrites.items() for edit in r.edits}
    code = digest(list(edits.values()), [r.helpers for r in rewrites.values()])
    identity = (functions[0], source, code, *edits.items())
    return Rewritten(
        candidate,
        code,
        device.kept(identity, lambda: live.build(functions, rewrites)),
        "\n".join(f"line {s.syntax.lineno}: {edits[s.document, s.span]}" for s in substitutions),
        "".join(file.patch(r.with_definitions()) for file, r in rewrites.items()),
    )
