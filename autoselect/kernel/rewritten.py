"""One formulation of a user's kernel: the kernel with some of its sites replaced."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from autoselect.backends.protocol import LaunchSettings
from autoselect.digest import digest
from autoselect.kernel import live, replacement
from autoselect.kernel.devices import Device, Interpreter
from autoselect.kernel.functions import Function
from autoselect.kernel.sandbox import Sandbox
from autoselect.kernel.sites import Spot
from autoselect.selection.subject import Runner
from autoselect.store.decision import Key, Verdict
from autoselect.tolerance import Tolerance


class Owner(Protocol):
    """What a formulation needs of the subject that built it."""

    functions: Sequence[Function]
    device: Device | Interpreter
    key: Key
    sandbox: Sandbox | None
    tolerance: str | Tolerance

    def launch(self, kernel: Any, warmup: bool = False) -> Any: ...


class Rewritten:
    def __init__(self, subject: Owner, picks: Mapping[Spot, replacement.Pick]) -> None:
        self._subject = subject
        rewrites = replacement.rewrite(subject.functions, picks, subject.device.library_function)
        edits = {
            (document, edit.span): edit.text for document, r in rewrites.items() for edit in r.edits
        }
        self.formula = "\n".join(
            f"line {s.syntax.lineno}: {edits[s.document, s.span]}" for s in picks
        )
        self.code = digest(list(edits.values()), [r.helpers for r in rewrites.values()])
        code = (subject.functions[0], subject.key.source, self.code, *edits.items())
        self.kernel = subject.device.kept(code, lambda: live.build(subject.functions, rewrites))
        self.patch: str | None = "".join(d.patch(r.with_definitions()) for d, r in rewrites.items())

    def machine_code(self, settings: LaunchSettings) -> str:
        return self._subject.device.machine_code(self.kernel, self._subject.launch, self.code)

    def gate(self, settings: LaunchSettings) -> Verdict:
        subject = self._subject
        assert subject.sandbox is not None
        return subject.sandbox.judge(
            functools.partial(subject.launch, self.kernel), subject.tolerance
        )

    def vouch(self, settings: LaunchSettings) -> Verdict:
        """The key holds the kernel's whole source, so no caller differs from the first."""
        return Verdict(0.0)

    def confirm(self, settings: LaunchSettings) -> Verdict:
        """The gate already runs at the real shape. A second run catches a result that varies."""
        return self.gate(settings)

    def runner(self, settings: LaunchSettings) -> Runner:
        assert self._subject.sandbox is not None
        return self._subject.sandbox.runner(functools.partial(self._subject.launch, self.kernel))
