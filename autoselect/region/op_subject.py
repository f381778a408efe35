"""One op on given operands, and the search among the variants of the ops in a formula."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import repeat
from typing import Any

from torch import Tensor

from autoselect.backends.layout import Layout, layout_of
from autoselect.backends.protocol import Backend, LaunchSettings
from autoselect.catalogue import parameters
from autoselect.catalogue.definition import Definition, gate_of
from autoselect.core.digest import digest
from autoselect.core.dtypes import dtype_name
from autoselect.core.errors import UnsupportedError
from autoselect.core.tolerance import Tolerance
from autoselect.formula import text, tree
from autoselect.formula.tree import Node
from autoselect.precision.op_rule import OpRule
from autoselect.precision.verdict import Verdict, worst_of
from autoselect.region import lowering, references, written_out
from autoselect.region.built import BuiltKernel
from autoselect.region.dry_run import OutputSpec
from autoselect.region.region import output_spec_of
from autoselect.region.tensor_subject import TensorSubject
from autoselect.selection import storage
from autoselect.selection.candidates import Candidates
from autoselect.selection.recipe import AS_WRITTEN, LOOKUP, Candidate, Pick
from autoselect.selection.search import SearchSpace
from autoselect.selection.store.decision import Outcome
from autoselect.selection.store.miss import Miss
from autoselect.selection.subject import Runner


class OpSubject(TensorSubject):
    """An op with no variants is read as a formula of built-in ops, whose variants are searched."""

    kind = "op"
    table_source = "the reference in float64"
    #: Its race leaves the backward pass out, so this only tells how its winner is to be served.
    needs_gradient = False

    def __init__(
        self,
        op: Definition,
        backend: Backend,
        operands: Sequence[Tensor],
        layout: Layout,
        tolerance: str | Tolerance,
    ) -> None:
        self.op, self.incumbent, self.rule = op, op.incumbent, OpRule(op, tolerance)
        self.parameters = tuple(op.unusual_parameters)
        source, gate, dtype = op.source_digest, gate_of([op]), dtype_name(operands[0].dtype)
        super().__init__(op.name, source, gate, dtype, backend, operands, layout, tolerance)

    def output_spec(self, operands: Sequence[Any], layout: Layout) -> OutputSpec | None:
        return output_spec_of(self.op, operands, layout.shape)

    def _traced(self) -> Node:
        root = references.formula(self.op)
        return root if self.tolerance == "strict" else written_out.recognise(root)

    def search_space(self) -> SearchSpace:
        op, tables = self.op, [LOOKUP] if self.can_look_up else []
        if op.variants:
            picks = op.picks([self.dtype] * len(self.inputs), self.backend.computes_in_half)
            listed = [*(Candidate((pick,)) for pick in picks), *tables]
            return SearchSpace(listed=listed, published_gains=op.published_gains(self.dtype))
        try:
            labels = lowering.axes(self._traced())
        except UnsupportedError as error:
            return SearchSpace(excluded=[Outcome(AS_WRITTEN, "unsupported", reason=str(error))])
        return (
            search_among(labels, self) if labels else SearchSpace(listed=[Candidate(()), *tables])
        )

    def formula(self, candidate: Candidate) -> Node:
        operands = tree.arguments([self.dtype] * len(self.inputs))
        if not self.op.variants:
            at_site = lowering.picked(lowering.axes(root := self._traced()), candidate)
            return lowering.lower(tree.substitute(root, operands), at_site, self.backend.device)
        if len(candidate.picks) != 1:
            raise UnsupportedError(f"it does not pick one variant of {self.op.name}")
        return self.op.formula(candidate.picks[0], operands)

    def describe(self, built: BuiltKernel) -> str:
        if built.candidate == LOOKUP or not self.op.variants:
            return super().describe(built)
        op, name = self.op, built.candidate.picks[0].variant
        pairs = zip(op.variants[name].argument_names, op.constants or repeat(None), strict=False)
        return text.one_line(op.formula_in_float32(name), [n for n, c in pairs if c is None])

    def dispatched_incumbent(self) -> Runner:
        return self.on_trial_operands(self.as_served(self.incumbent))

    def reference(self, *operands: Any) -> Tensor:
        return self.op.reference(*operands)

    def table(self, every_value: Tensor) -> Tensor:
        return self.reference(every_value.double())

    def verdict_name(self, code: str, launch_settings: LaunchSettings | None = None) -> str:
        return digest(super().verdict_name(code, launch_settings), self.op.may_be_inexact)

    def incumbent_error(self) -> float | None:
        def judge() -> Verdict:
            return worst_of([oracle.judge_incumbent() for oracle in self.oracles_on_probes()])

        return storage.verdict(self.verdict_name("incumbent"), judge).error

    def miss(self) -> Miss:
        return replace(super().miss(), constants=parameters.to_text(self.op.constants))


def admitted_variants(
    op: Definition, dtype: str, within: TensorSubject
) -> tuple[list[Pick], list[Outcome]]:
    """Those that pass the op's own gate, and what became of the rest. No other may be fused."""
    alone = op.usual if op.built_in else op
    if alone.may_be_inexact:
        alone = replace(alone, may_be_inexact=False)
    backend, columns = within.backend, within.layout.columns if op.reduces else 64
    operands = alone.example((2, columns), dtype, backend.device)
    subject = OpSubject(alone, backend, operands, layout_of(operands, op.reduces), within.tolerance)
    candidates = Candidates(subject)
    admitted = candidates.admit([Candidate((Pick(name),)) for name in op.variants])
    refused = [outcome for outcome in candidates.outcomes.values() if outcome.reason]
    return [built.candidate.picks[0] for built in admitted], refused


def search_among(labels: Mapping[lowering.Axis, str], subject: TensorSubject) -> SearchSpace:
    """One axis for each op in a formula, with its admitted variants."""
    axes, excluded = [], []
    for (op, dtype), label in labels.items():
        picks, refused = admitted_variants(op, dtype, subject)
        axes.append([replace(pick, site=label) for pick in picks])
        excluded += [replace(outcome, name=f"{label}={outcome.name}") for outcome in refused]
    return SearchSpace(axes, [LOOKUP] if subject.can_look_up else [], excluded)
