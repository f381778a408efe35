"""A region on given operands: its ops' variants are chosen together, and judged as a whole."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from autoselect.backends.layout import Argument, Layout
from autoselect.backends.protocol import Backend, LaunchSettings
from autoselect.catalogue.definition import gate_of
from autoselect.core.calls import Function
from autoselect.core.digest import digest
from autoselect.core.tolerance import Tolerance
from autoselect.formula import tree
from autoselect.formula.tree import Node
from autoselect.precision.regions import RegionRule
from autoselect.precision.verdict import Verdict
from autoselect.region import lowering, periodic, refusals
from autoselect.region.built import BuiltKernel
from autoselect.region.dry_run import OutputSpec
from autoselect.region.op_subject import search_among
from autoselect.region.region import Region
from autoselect.region.tensor_subject import TensorSubject
from autoselect.selection.recipe import Candidate
from autoselect.selection.search import SearchSpace


class RegionSubject(TensorSubject):
    kind = "region"
    table_source = "the original"
    rule: RegionRule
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
        slack = max((op.atol for op, _ in region.axes), default=0.0)
        code = (region.code, region.written, region.destination)
        self.rule = RegionRule(*code, operands, layout, tolerance, slack, self.wanted)
        name, dtype, gate = region.name + suffix, region.written.dtype, gate_of(region.ops)
        super().__init__(
            name, region.source_digest, gate, dtype, backend, operands, layout, tolerance
        )

    def output_spec(self, operands: Sequence[Argument], layout: Layout) -> OutputSpec | None:
        return self.region.dry_runs.output_spec(operands, layout.shape, bool(self.wanted))

    def search_space(self) -> SearchSpace:
        return search_among(self.region.axes, self)

    def lower(self, root: Node, at_site: lowering.AtSite) -> Node:
        return lowering.lower(root, at_site, self.backend.device, self.region.rounds_every_step)

    def formula(self, candidate: Candidate) -> Node:
        return self.lower(self.region.computed, lowering.picked(self.region.axes, candidate))

    def function(
        self, built: BuiltKernel, settings: LaunchSettings, operands: Sequence[Any], layout: Layout
    ) -> Function:
        run = self.unchecked_function(built, settings, operands, layout)
        if self.destination is not None:
            run = refusals.unless_write_is_unsafe(run, self.incumbent, self.destination)
        return refusals.unless_number_overflows(run, self.region, operands)

    unchecked_function = TensorSubject.function

    def reference(self, *operands: Any) -> Any:
        return self.region.code.in_float64(operands)

    def table(self, every_value: Tensor) -> Tensor:
        return self.region.original(every_value)

    def verdict_name(self, code: str, launch_settings: LaunchSettings | None = None) -> str:
        """Call sites share a key, but a kernel is judged against each one's own code."""
        return digest(super().verdict_name(code, launch_settings), self.region.code.digest)

    def gate_on_probes(self, built: BuiltKernel, settings: LaunchSettings) -> Verdict:
        for step in periodic.verdicts(self.region.computed, self):
            if not step.passed:
                return step
        return super().gate_on_probes(built, settings)

    gate_for_caller = gate_on_probes

    def incumbent_error(self) -> float | None:
        return self.oracles_on_callers_data()[0].judge_incumbent().error
