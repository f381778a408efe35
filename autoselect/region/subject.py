"""A region on given operands: its ops' variants are chosen together, and judged as a whole."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from autoselect.backends.layout import Argument, Layout
from autoselect.backends.protocol import Backend, LaunchSettings
from autoselect.catalogue.definition import Definition, gate_of
from autoselect.catalogue.subject import admitted_variants
from autoselect.digest import digest
from autoselect.formula import tree
from autoselect.formula.tree import Node
from autoselect.pointwise import trial_data
from autoselect.pointwise.built import UNWRITTEN, Built
from autoselect.pointwise.recognition import Function
from autoselect.pointwise.rehearsal import Conduct
from autoselect.pointwise.subject import LOOKUP, PointwiseSubject
from autoselect.region import cases, lowering, periodic, refusals
from autoselect.region.cases import Case
from autoselect.region.expectation import Expectation, Site
from autoselect.region.region import Region
from autoselect.selection import storage
from autoselect.selection.gate import without_values, worst_of
from autoselect.selection.subject import Formulations, picks_of
from autoselect.store.decision import Outcome, Verdict
from autoselect.tolerance import Tolerance


class RegionSubject(PointwiseSubject):
    kind = "region"
    table_source = "the original"
    #: The operands that need a gradient.
    wanted: Sequence[int] = ()

    def __init__(
        self,
        region: Region,
        backend: Backend,
        operands: Sequence[Argument],
        layout: Layout,
        tolerance: str | Tolerance,
        suffix: str = "",
    ) -> None:
        self.region, self.location, self.destination = region, region.location, region.destination
        self.incumbent, self.results = region.original, len(tree.results(region.written))
        self.site = Site(region, operands, layout, tolerance, self.wanted)
        name, dtype, gate = region.name + suffix, region.written.dtype, gate_of(region.ops)
        super().__init__(
            name, region.source_digest, gate, dtype, backend, operands, layout, tolerance
        )

    def conduct(self, operands: Sequence[Argument], layout: Layout) -> Conduct | None:
        return self.region.rehearsals.conduct(operands, layout.shape, bool(self.wanted))

    def _admitted(self, op: Definition, dtype: str) -> tuple[list[str], list[Outcome]]:
        return admitted_variants(op, dtype, self.backend, self.tolerance, self.layout.columns)

    def formulations(self) -> Formulations:
        axes: dict[str, list[str]] = {}
        excluded: list[Outcome] = []
        for (op, dtype), label in self.region.axes.items():
            axes[label], refused = self._admitted(op, dtype)
            excluded += [replace(outcome, name=f"{label}={outcome.name}") for outcome in refused]
        return Formulations(axes, [LOOKUP] if self.can_look_up else [], excluded)

    def lower(self, root: Node, at_site: lowering.AtSite) -> Node:
        return lowering.lower(root, at_site, self.backend.device, self.region.rounds_every_step)

    def formula(self, name: str) -> Node:
        return self.lower(self.region.computed, lowering.picked(self.region.axes, picks_of(name)))

    def where_safe(self, run: Function, operands: Sequence[Argument]) -> Function:
        if self.destination is not None:
            run = refusals.unless_write_is_unsafe(run, self.incumbent, self.destination)
        return refusals.unless_number_overflows(run, self.region, operands)

    def reference(self, *operands: Any) -> Any:
        return self.region.code.in_float64(operands)

    def table(self, every_value: torch.Tensor) -> torch.Tensor:
        return self.region.original(every_value)

    def verdict_name(self, code: str, launch_settings: LaunchSettings | None = None) -> str:
        """Sites share a key, but each one's own code must vouch for the kernel."""
        return digest(super().verdict_name(code, launch_settings), self.region.code.digest)

    def expect(self, case: Case, by_value: bool = True) -> Expectation:
        return Expectation(self.site, case, None, by_value)

    def attempt(self, built: Built, expected: Expectation, settings: LaunchSettings) -> Verdict:
        results = built.run(expected.case, expected.layout, settings)
        return UNWRITTEN if results is None else expected.judge(results)

    def _attempt_all(
        self, built: Built, expectations: Iterable[Expectation], settings: LaunchSettings
    ) -> Verdict:
        verdicts = []
        for expected in expectations:
            verdicts.append(self.attempt(built, expected, settings))
            if not verdicts[-1].passed:
                break
        return worst_of(verdicts)

    def _expect_once(self, name: str, make: Iterator[Expectation]) -> list[Expectation]:
        if name not in self.scratch:
            self.scratch[name] = list(make)
        return self.scratch[name]  # type: ignore[no-any-return]

    def _on_our_inputs(self) -> Iterator[Expectation]:
        operands, layout = self.operands, self.layout
        for case in cases.hard(operands, layout, self.site.bound(self.site.narrowest)):
            yield self.expect(case, by_value=False)
        noise = cases.noise(operands, layout)
        yield self.expect(cases.whole_numbers(noise, layout), by_value=False)
        yield from map(self.expect, cases.at_every_scale(noise, layout))

    def _on_callers_inputs(self) -> Iterator[Expectation]:
        sample = trial_data.Sample(self.trial_layout, self.backend.device, cases.ELEMENTS)
        case = sample.of_operands(self.timed_part)
        return map(self.expect, cases.at_every_scale(case, self.layout))

    def vouch(self, built: Built, launch_settings: LaunchSettings) -> Verdict:
        operands: Sequence[Any] = self.operands
        scalars = [
            repr(x if access == "number" else cases.as_scalar(x).item())
            for x, access in zip(operands, self.layout.accesses, strict=True)
            if access in ("scalar", "number")
        ]

        def judge() -> Verdict:
            for step in periodic.verdicts(self.region.computed, self.backend, self.tolerance):
                if not step.passed:
                    return step
            expectations = self._expect_once("ours", self._on_our_inputs())
            verdict = self._attempt_all(built, expectations, launch_settings)
            return without_values(verdict) if scalars else verdict

        name = digest(self.verdict_name(built.code, launch_settings), scalars)
        return storage.verdict(name, judge)

    def gate(self, built: Built, launch_settings: LaunchSettings) -> Verdict:
        verdict = self.vouch(built, launch_settings)
        if not verdict.passed:
            return verdict
        expectations = self._expect_once("theirs", self._on_callers_inputs())
        on_theirs = self._attempt_all(built, expectations, launch_settings)
        return worst_of([verdict, without_values(on_theirs)])

    def judge(self, operands: Sequence[Argument], results: Sequence[torch.Tensor]) -> Verdict:
        return Expectation(self.site, list(operands)).judge(results)

    def incumbent_error(self) -> float | None:
        return self._expect_once("theirs", self._on_callers_inputs())[0].original_error()
