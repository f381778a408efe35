"""A region on given operands: its ops' variants are chosen together, and judged as a whole."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from autoselect.backends.layout import Layout
from autoselect.backends.protocol import LaunchSettings, default_settings
from autoselect.catalogue.definition import Definition
from autoselect.catalogue.variant import Variant
from autoselect.core.calls import Function
from autoselect.formula import terms, tree
from autoselect.formula.tree import Node
from autoselect.invention.forms import formula_of
from autoselect.precision.chains import ChainRule
from autoselect.precision.regions import RegionRule
from autoselect.precision.verdict import Verdict
from autoselect.region import invented, lowering, refusals
from autoselect.region.built import BuiltKernel
from autoselect.region.call import Call
from autoselect.region.op_subject import (
    as_gated_alone,
    may_fuse_invented,
    on_its_own,
    plainest_and_cheapest,
    search_among,
)
from autoselect.region.region import Region
from autoselect.region.tensor_subject import TensorSubject, whole_form
from autoselect.selection import storage
from autoselect.selection.recipe import Candidate, Pick
from autoselect.selection.search import SearchSpace

# A region's rule cannot judge a remainder of a large quotient, where one rounding of the dividend
# excuses any result. That is where a vendor's own fails, so it is gated as an op is.
_FMOD = Definition("fmod", torch.fmod, torch.fmod)
_FMOD.add(Variant.of_formula("library", lambda x, y: tree.apply("fmod", x, y)))


def _without_autocast() -> torch.autocast:
    """For emulating forms, which runs on the CPU and is none of the caller's code."""
    return torch.autocast("cpu", enabled=False)


class RegionSubject(TensorSubject):
    kind = "region"
    rule: RegionRule

    def __init__(self, region: Region, call: Call, suffix: str = "") -> None:
        slack = max((op.atol for op, _ in region.axes), default=0.0)
        code = region.code, region.written, region.extent, region.destinations.values()
        given = call.operands, call.layout
        self.rule = RegionRule(*code, *given, call.tolerance, slack, self.wanted)
        super().__init__(region, call, region.name + suffix, region.source_digest)

    def search_space(self) -> SearchSpace:
        region, space = self.region, search_among(self.region.axes, self)
        written = plainest_and_cheapest(region.computed, region.axes, space, self)
        if not written or not (rule := self._rule_for_whole_forms(written[0])):
            return space
        with _without_autocast():
            picks = invented.for_region(rule, tree.convert(written[1], self.dtype), self.inputs)
        return replace(space, listed=[*space.listed, *(Candidate((pick,)) for pick in picks)])

    def _rule_for_whole_forms(self, plainest: Node) -> ChainRule | None:
        if self.region.keeps_bits:
            return None
        what = self.inputs, self.call.tolerance, self.backend.instructions
        return invented.rule_for_region(tree.convert(plainest, self.dtype), *what)

    def lower(self, root: Node, at_site: lowering.AtSite) -> Node:
        return lowering.lower(root, at_site, self.backend.device, self.region.rounds_every_step)

    def formula(self, candidate: Candidate) -> Node:
        if form := whole_form(candidate):
            return formula_of(form, tree.arguments([each.dtype for each in self.inputs]))
        return self.lower(self.region.computed, lowering.picked(self.region.axes, candidate))

    def function(
        self, built: BuiltKernel, settings: LaunchSettings, operands: Sequence[Any], layout: Layout
    ) -> Function:
        run = self.unchecked_function(built, settings, operands, layout)
        if written := self.region.destinations.values():
            run = refusals.unless_write_is_unsafe(run, self.incumbent, written, operands)
        run = refusals.unless_index_is_outside(run, self.incumbent, operands, layout.columns)
        return refusals.unless_number_overflows(run, self.region, operands)

    unchecked_function = TensorSubject.function

    def gate_on_probes(self, built: BuiltKernel, settings: LaunchSettings) -> Verdict:
        has_fmod = any(step.op == "fmod" for step in terms.steps(self.region.computed))
        if has_fmod and not (verdict := self._gate_alone(_FMOD, "float32", Pick("library"))).passed:
            return verdict
        if not (verdict := self._gate_forms(built)).passed:
            return verdict
        return super().gate_on_probes(built, settings)

    gate_for_caller = gate_invented = gate_on_probes

    def _gate_forms(self, built: BuiltKernel) -> Verdict:
        """Its invented formulas by themselves, each value by value."""
        if whole_form(built.candidate):
            judge = functools.partial(self._judge_whole_form, built.program.formula)
            return storage.verdict(self.verdict_name(f"value by value {built.code}"), judge)
        by_label = {pick.site: pick for pick in built.candidate.invented}
        for (op, dtype), label in self.region.axes.items():
            if label in by_label:
                if not may_fuse_invented(op):
                    return Verdict(None, f"{op.name} takes no invented form in a region")
                pick = replace(by_label[label], site="")
                if not (verdict := self._gate_alone(as_gated_alone(op), dtype, pick)).passed:
                    return verdict
        return Verdict(0.0)

    def _judge_whole_form(self, formula: Node) -> Verdict:
        region, space = self.region, search_among(self.region.axes, self)
        written = plainest_and_cheapest(region.computed, region.axes, space, self)
        if not written or not (rule := self._rule_for_whole_forms(written[0])):
            return Verdict(None, "the region takes no form of its own")
        with _without_autocast():
            return rule.judge(formula)

    def _gate_alone(self, op: Definition, dtype: str, pick: Pick) -> Verdict:
        step = on_its_own(op, dtype, self)
        [alone] = step.build([Candidate((pick,))])
        if isinstance(alone, Exception):
            raise alone
        verdict = step.gate(alone, default_settings(step.launch_space))
        return replace(verdict, reason=verdict.reason and f"{verdict.reason}, in {op.name}")

    def incumbent_error(self) -> float | None:
        return self.oracles_on_callers_data()[0].judge_incumbent().error
