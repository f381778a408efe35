"""A region on given operands: its ops' variants are chosen together, and judged as a whole."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from autoselect.backends.layout import Layout
from autoselect.backends.protocol import LaunchSettings, default_settings
from autoselect.catalogue.definition import Definition
from autoselect.catalogue.variant import Variant
from autoselect.core.calls import Function
from autoselect.formula import tree
from autoselect.formula.tree import Node
from autoselect.precision.regions import RegionRule
from autoselect.precision.verdict import Verdict
from autoselect.region import lowering, refusals
from autoselect.region.built import BuiltKernel
from autoselect.region.call import Call
from autoselect.region.op_subject import on_its_own, search_among
from autoselect.region.region import Region
from autoselect.region.tensor_subject import TensorSubject
from autoselect.selection.recipe import Candidate, Pick
from autoselect.selection.search import SearchSpace


def _as_op(name: str) -> Definition:
    op = Definition(name, getattr(torch, name), getattr(torch, name))
    op.add(Variant.of_formula(name, lambda x: tree.apply(name, x)))
    return op


# A region's rule cannot judge these on huge arguments, where one rounding of the argument excuses
# any result. That is where a vendor's range reduction fails, so they are gated as ops are.
_PERIODIC = {name: _as_op(name) for name in ("sin", "cos")}


class RegionSubject(TensorSubject):
    kind = "region"
    rule: RegionRule

    def __init__(self, region: Region, call: Call, suffix: str = "") -> None:
        slack = max((op.atol for op, _ in region.axes), default=0.0)
        code = region.code, region.written, region.destination
        given = call.operands, call.layout
        self.rule = RegionRule(*code, *given, call.tolerance, slack, self.wanted)
        super().__init__(region, call, region.name + suffix, region.source_digest)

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
        if self.region.destination is not None:
            run = refusals.unless_write_is_unsafe(run, self.incumbent, self.region.destination)
        return refusals.unless_number_overflows(run, self.region, operands)

    unchecked_function = TensorSubject.function

    def gate_on_probes(self, built: BuiltKernel, settings: LaunchSettings) -> Verdict:
        dtypes = {node.dtype for node in tree.walk(self.region.computed) if node.op in _PERIODIC}
        # Both if it has either, since each is the other's derivative.
        for dtype, name in itertools.product(sorted(dtypes), _PERIODIC):
            step = on_its_own(_PERIODIC[name], dtype, self)
            [alone] = step.build([Candidate((Pick(name),))])
            if isinstance(alone, Exception):
                raise alone
            if not (verdict := step.gate(alone, default_settings(step.launch_space))).passed:
                return replace(verdict, reason=f"{verdict.reason}, in {name}")
        return super().gate_on_probes(built, settings)

    gate_for_caller = gate_on_probes

    def incumbent_error(self) -> float | None:
        return self.oracles_on_callers_data()[0].judge_incumbent().error
