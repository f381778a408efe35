"""One compiled formulation of a pointwise subject: how it is launched, checked and timed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NoReturn, Protocol

import torch

from autoselect.backends.layout import Argument, Layout
from autoselect.backends.protocol import Backend, Kernel, Launch, LaunchSettings
from autoselect.digest import digest
from autoselect.formula.program import Program
from autoselect.formula.tree import Node
from autoselect.native.launch import CLaunch
from autoselect.pointwise import guards, trial_data
from autoselect.pointwise.plan import into_new_output, into_new_outputs, into_operand, reordered
from autoselect.pointwise.recognition import AsDispatched, Function
from autoselect.pointwise.rehearsal import as_results
from autoselect.selection import probes
from autoselect.selection.gate import without_values
from autoselect.selection.subject import Runner
from autoselect.store.decision import Verdict

UNWRITTEN = Verdict(None, "it leaves part of its output unwritten")

_tables: dict[str, torch.Tensor] = {}


def _raise(error: Exception) -> NoReturn:
    raise error


Strides = tuple[int, ...]


class Owner(Protocol):
    """What a formulation needs of the subject that built it. `PointwiseSubject` says the rest."""

    backend: Backend
    dtype: str
    destination: int | None
    incumbent: Function
    table_source: str
    operands: Sequence[Argument]
    layout: Layout
    trial_operands: Sequence[Argument]
    trial_layout: Layout

    def describe(self, name: str, formula: Node) -> str: ...
    def table(self, every_value: torch.Tensor) -> torch.Tensor: ...
    def verdict_name(self, code: str) -> str: ...
    def result_strides(self, operands: Sequence[Argument], layout: Layout) -> list[Strides]: ...
    def where_safe(self, run: Function, operands: Sequence[Argument]) -> Function: ...
    def on_trial_operands(self, function: Function) -> Runner: ...
    def gate(self, built: Built, launch_settings: LaunchSettings) -> Verdict: ...
    def vouch(self, built: Built, launch_settings: LaunchSettings) -> Verdict: ...
    def judge(self, operands: Sequence[Argument], results: Sequence[torch.Tensor]) -> Verdict: ...


class Built:
    patch: str | None = None

    def __init__(
        self, subject: Owner, name: str, program: Program, source: str, kernel: Kernel
    ) -> None:
        self.subject, self.name, self.program, self.kernel = subject, name, program, kernel
        self.code = digest(source)
        self._dtypes = [getattr(torch, dtype) for dtype in program.output_dtypes]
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

    def _unchecked_plan(
        self, operands: Sequence[Argument], layout: Layout, launch_settings: LaunchSettings
    ) -> Function:
        launch, dtype = self.launch(layout, launch_settings), self._dtypes[-1]
        if self.subject.destination is not None:
            return into_operand(launch, self.subject.destination)
        *earlier, strides = self.subject.result_strides(operands, layout)
        if earlier:
            forms = list(zip([*earlier, strides], self._dtypes, strict=True))
            return into_new_outputs(launch, layout.shape, forms, self.subject.backend.device)
        if layout.is_ordered_as(strides):
            return into_new_output(launch, replace(layout, strides=strides), operands, dtype)
        return reordered(into_new_output(launch, layout, operands, dtype), strides)

    def plan(
        self, operands: Sequence[Argument], layout: Layout, launch_settings: LaunchSettings
    ) -> Function:
        run = self._unchecked_plan(operands, layout, launch_settings)
        return self.subject.where_safe(run, operands)

    def as_served(
        self, operands: Sequence[Argument], layout: Layout, launch_settings: LaunchSettings
    ) -> Function:
        """All that a user's call goes through, except that a failure is raised."""
        run, subject = self.plan(operands, layout, launch_settings), self.subject
        run = guards.guarded(run, subject.incumbent, subject.backend, _raise)
        # A winner of eager calls alone has to ask this, so the race pays for asking.
        if subject.backend.stopwatch:
            run = guards.unless_captured(run, subject.incumbent, subject.backend)
        return AsDispatched(run)

    def run(
        self, operands: Sequence[Argument], layout: Layout, launch_settings: LaunchSettings
    ) -> list[torch.Tensor] | None:
        """Into new, poisoned outputs. None if part of one was left unwritten."""
        outputs = [layout.empty(dtype, self.subject.backend.device) for dtype in self._dtypes]
        launch = self.launch(layout, launch_settings)
        return outputs if trial_data.fills(outputs, lambda: launch(*outputs, *operands)) else None

    def machine_code(self, settings: LaunchSettings) -> str:
        return self.kernel.machine_code(self.subject.layout, settings)

    def gate(self, settings: LaunchSettings) -> Verdict:
        return self.subject.gate(self, settings)

    def vouch(self, settings: LaunchSettings) -> Verdict:
        return self.subject.vouch(self, settings)

    def _judge(
        self, operands: Sequence[Argument], layout: Layout, results: Sequence[torch.Tensor] | None
    ) -> Verdict:
        if results is None:
            return UNWRITTEN
        sample = trial_data.Sample(layout, results[0].device)
        picked = [sample.of_output(result) for result in results]
        return self.subject.judge(sample.of_operands(operands), picked)

    def _serve_once(self, settings: LaunchSettings) -> Sequence[torch.Tensor]:
        subject = self.subject
        given: list[Any] = list(subject.operands)
        if subject.destination is not None:
            given[subject.destination] = trial_data.copy_with_strides(given[subject.destination])
        return as_results(self.as_served(given, subject.layout, settings)(*given))

    def confirm(self, settings: LaunchSettings) -> Verdict:
        subject = self.subject
        trial = subject.trial_operands, subject.trial_layout
        verdict = self._judge(*trial, self.run(*trial, settings))
        if not verdict.passed:
            return without_values(verdict)  # The caller's numbers are among the trial operands.
        # A served output may be memory that a rival has just filled with the right values.
        if self.run(subject.operands, subject.layout, settings) is None:
            return UNWRITTEN
        served = self._serve_once(settings)
        return without_values(self._judge(subject.operands, subject.layout, served))

    def runner(self, settings: LaunchSettings) -> Runner:
        subject = self.subject
        run = self.as_served(subject.trial_operands, subject.trial_layout, settings)
        return subject.on_trial_operands(run)
