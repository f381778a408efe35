"""One compiled formulation of a pointwise subject: how it is launched, checked and timed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from autoselect.backends.layout import Argument, Layout
from autoselect.backends.protocol import Kernel, Launch, LaunchSettings
from autoselect.digest import digest
from autoselect.formula.program import Program
from autoselect.native.launch import CLaunch
from autoselect.pointwise import trial_data
from autoselect.pointwise.plan import into_new_output, into_operand, reordered
from autoselect.pointwise.recognition import AsDispatched
from autoselect.selection import probes
from autoselect.selection.subject import Runner
from autoselect.store.decision import Verdict

if TYPE_CHECKING:
    from autoselect.pointwise.subject import PointwiseSubject

UNWRITTEN = Verdict(None, "it leaves part of its output unwritten")

_tables: dict[str, torch.Tensor] = {}


class Built:
    patch: str | None = None

    def __init__(
        self, subject: PointwiseSubject, name: str, program: Program, source: str, kernel: Kernel
    ) -> None:
        self.subject, self.name, self.program, self.kernel = subject, name, program, kernel
        self.code = digest(source)
        self._looks_up = program.formula.op == "lookup"

    @property
    def formula(self) -> str:
        if self._looks_up:
            return f"table[x], of all 65,536 results of {self.subject.table_source}"
        return self.subject.describe(self.name, self.program.formula)

    def _table(self) -> torch.Tensor:
        subject = self.subject
        identity = subject.verdict_name("table")
        if identity not in _tables:
            every = probes.every_half(subject.dtype)
            _tables[identity] = subject.table(every).to(every.dtype).contiguous()
        return _tables[identity]

    def launch(self, layout: Layout, launch_settings: LaunchSettings) -> Launch:
        launch = self.kernel.bind(layout, launch_settings)
        if not self._looks_up:
            return launch
        assert isinstance(launch, CLaunch)
        return launch.reading(self._table())

    def plan(
        self, operands: Sequence[Argument], layout: Layout, launch_settings: LaunchSettings
    ) -> Callable[..., torch.Tensor]:
        launch, dtype = self.launch(layout, launch_settings), getattr(torch, self.subject.dtype)
        if self.subject.destination is not None:
            return into_operand(launch, self.subject.destination)
        strides = self.subject.result_strides(operands, layout)
        if layout.is_ordered_as(strides):
            return into_new_output(launch, replace(layout, strides=strides), operands, dtype)
        return reordered(into_new_output(launch, layout, operands, dtype), strides)

    def run(
        self, operands: Sequence[Argument], layout: Layout, launch_settings: LaunchSettings
    ) -> torch.Tensor | None:
        """Into a new, poisoned output. None if part of that was left unwritten."""
        out = layout.empty(getattr(torch, self.subject.dtype), self.subject.backend.device)
        launch = self.launch(layout, launch_settings)
        return out if trial_data.fills(out, lambda: launch(out, *operands)) else None

    def machine_code(self, settings: LaunchSettings) -> str:
        return self.kernel.machine_code(self.subject.layout, settings)

    def gate(self, settings: LaunchSettings) -> Verdict:
        return self.subject.gate(self, settings)

    def check(
        self, operands: Sequence[Argument], layout: Layout, settings: LaunchSettings
    ) -> Verdict:
        out = self.run(operands, layout, settings)
        if out is None:
            return UNWRITTEN
        sample = trial_data.Sample(layout, out.device)
        return self.subject.judge(sample.of_operands(operands), sample.of_output(out))

    def confirm(self, settings: LaunchSettings) -> Verdict:
        subject = self.subject
        verdict = self.check(subject.trial_operands, subject.trial_layout, settings)
        return self.check(subject.operands, subject.layout, settings) if verdict.passed else verdict

    def runner(self, settings: LaunchSettings) -> Runner:
        run = self.plan(self.subject.trial_operands, self.subject.trial_layout, settings)
        return self.subject.on_trial_operands(AsDispatched(run))
