"""One op on given operands, and the search among the variants of the ops in a formula."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import repeat

from autoselect.backends.layout import layout_of
from autoselect.catalogue import parameters
from autoselect.catalogue.definition import Definition
from autoselect.core.errors import UnsupportedError
from autoselect.formula import text, tree
from autoselect.formula.program import Program
from autoselect.formula.tree import Node
from autoselect.precision.op_rule import OpRule
from autoselect.precision.verdict import Verdict, worst_of
from autoselect.region import lowering, references, written_out
from autoselect.region.call import Call
from autoselect.region.region import region_of
from autoselect.region.tensor_subject import TensorSubject
from autoselect.selection import storage
from autoselect.selection.candidates import Candidates
from autoselect.selection.recipe import AS_WRITTEN, LOOKUP, Candidate, Pick
from autoselect.selection.search import SearchSpace
from autoselect.selection.store.decision import Miss, Outcome
from autoselect.selection.subject import Runner


class OpSubject(TensorSubject):
    """An op with no variants is read as a formula of built-in ops, whose variants are searched."""

    kind = "op"

    def __init__(self, op: Definition, call: Call) -> None:
        self.op, self.rule = op, OpRule(op, call.tolerance, op.unusual_parameters)
        region = region_of(op, call.operands[0].dtype)
        super().__init__(region, call, op.name, op.source_digest, *op.unusual_parameters)

    def gated_ops(self) -> list[Definition]:
        return [self.op]

    def _traced(self) -> Node:
        root = references.formula(self.op)
        return root if self.call.tolerance == "strict" else written_out.recognise(root)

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

    def describe(self, candidate: Candidate, program: Program) -> str:
        if candidate == LOOKUP or not self.op.variants:
            return super().describe(candidate, program)
        op, name = self.op, candidate.picks[0].variant
        pairs = zip(op.variants[name].argument_names, op.constants or repeat(None), strict=False)
        return text.one_line(op.formula_in_float32(name), [n for n, c in pairs if c is None])

    def dispatched_incumbent(self) -> Runner:
        return self.on_trial_operands(self.as_served(self.incumbent))

    def incumbent_error(self) -> float | None:
        def judge() -> Verdict:
            return worst_of([oracle.judge_incumbent() for oracle in self.oracles_on_probes()])

        return storage.verdict(self.verdict_name("incumbent"), judge).error

    def miss(self) -> Miss:
        return replace(super().miss(), constants=parameters.to_text(self.op.constants))


def on_its_own(op: Definition, dtype: str, within: TensorSubject) -> OpSubject:
    """An op that is part of another subject, for its gate."""
    backend, columns = within.backend, within.layout.columns if op.reduces else 64
    operands = op.example((2, columns), dtype, backend.device)
    layout = layout_of(operands, op.reduces)
    return OpSubject(op, Call(backend, operands, layout, within.call.tolerance))


def admitted_variants(
    op: Definition, dtype: str, within: TensorSubject
) -> tuple[list[Pick], list[Outcome]]:
    """Those that pass the op's own gate, and what became of the rest. No other may be fused."""
    alone = op.usual if op.built_in else op
    if alone.may_be_inexact:
        alone = replace(alone, may_be_inexact=False)
    candidates = Candidates(on_its_own(alone, dtype, within))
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
