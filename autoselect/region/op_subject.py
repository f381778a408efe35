"""One op on given operands, and the search among the variants of the ops in a formula."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import repeat

from autoselect.backends.layout import layout_of
from autoselect.catalogue import parameters
from autoselect.catalogue.definition import Definition
from autoselect.core.errors import UnsupportedError
from autoselect.formula import text, tree
from autoselect.formula.program import Program
from autoselect.formula.tree import Node
from autoselect.invention.cost import Cost, varying_by
from autoselect.invention.fitting import MAX_DEGREE
from autoselect.precision.op_rule import OpRule
from autoselect.precision.verdict import Verdict, worst_of
from autoselect.region import invented, lowering, references, written_out
from autoselect.region.call import Call
from autoselect.region.region import region_of
from autoselect.region.tensor_subject import TensorSubject, whole_form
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
        self.domain = op.domain
        region = region_of(op, call.operands[0].dtype)
        super().__init__(region, call, op.name, op.source_digest, *op.unusual_parameters)

    def gated_ops(self) -> list[Definition]:
        return [self.op]

    def _traced(self) -> Node:
        root = references.formula(self.op)
        return root if self.call.tolerance == "strict" else written_out.recognise(root)

    def invented_picks(self, written: tuple[Node, ...]) -> Sequence[Pick]:
        what = self.dtype, self.call.tolerance, self.backend.instructions
        return invented.for_op(self.op, written, *what)

    def _invented(self, written: tuple[Node, ...]) -> list[Candidate]:
        return [Candidate((pick,)) for pick in self.invented_picks(written)]

    def search_space(self) -> SearchSpace:
        op, tables = self.op, [LOOKUP] if self.can_look_up else []
        if op.variants:
            picks = op.picks([self.dtype] * len(self.inputs), self.backend.computes_in_half)
            forms = self._invented(invented.written_formulas(op))
            listed = [*(Candidate((pick,)) for pick in picks), *forms, *tables]
            return SearchSpace(listed=listed, published_gains=op.published_gains(self.dtype))
        try:
            labels = lowering.axes(root := self._traced())
        except UnsupportedError as error:
            return self._of_its_values_alone(str(error), tables)
        space = search_among(labels, self)
        fenced = plainest_and_cheapest(root, labels, space, self)
        written = tuple(tree.without("fence", formula) for formula in fenced)
        return replace(space, listed=[*space.listed, *self._invented(written)])

    def _of_its_values_alone(self, obstacle: str, tables: list[Candidate]) -> SearchSpace:
        """For a reference that cannot be traced."""
        excluded = [Outcome(AS_WRITTEN, "unsupported", reason=obstacle)]
        fitted = self._invented(()) if self.domain else []
        if not fitted and self.op.arity == 1 and not self.op.reduces:
            too_hard = f"no fit of degree {MAX_DEGREE} or less is precise on all of its domain"
            reason = too_hard if self.domain else "give the op a domain, and it can be fitted"
            excluded.append(Outcome("fitted", "unsupported", reason=reason, origin="fitted"))
        return SearchSpace(listed=[*fitted, *tables] if self.domain else [], excluded=excluded)

    def formula(self, candidate: Candidate) -> Node:
        operands = tree.arguments([self.dtype] * len(self.inputs))
        if not self.op.variants and not whole_form(candidate):
            at_site = lowering.picked(lowering.axes(root := self._traced()), candidate)
            return lowering.lower(tree.substitute(root, operands), at_site, self.backend.device)
        if len(candidate.picks) != 1 or candidate.picks[0].site:
            raise UnsupportedError(f"it does not pick one variant of {self.op.name}")
        return self.op.formula(candidate.picks[0], operands)

    def describe(self, candidate: Candidate, program: Program) -> str:
        if candidate == LOOKUP or not (self.op.variants or whole_form(candidate)):
            return super().describe(candidate, program)
        op, [pick] = self.op, candidate.picks
        named_as = op.variants.get(pick.variant) or next(iter(op.variants.values()), None)
        names = named_as.argument_names if named_as else op.parameters.names or "xyzuvw"
        pairs = zip(names, op.constants or repeat(None), strict=False)
        formula = op.formula(replace(pick, in_half=False), tree.arguments(["float32"] * op.arity))
        return text.one_line(formula, [name for name, constant in pairs if constant is None])

    gate_invented = TensorSubject.gate_on_probes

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


@functools.lru_cache(maxsize=256)
def as_gated_alone(op: Definition) -> Definition:
    alone = op.usual if op.built_in else op
    return replace(alone, may_be_inexact=False) if alone.may_be_inexact else alone


def may_fuse_invented(op: Definition) -> bool:
    """Such a form has the op's numbers built in, and nothing in a region checks a domain."""
    return not op.domain and as_gated_alone(op).constants == op.constants


def admitted_variants(
    op: Definition, dtype: str, within: TensorSubject
) -> tuple[list[Pick], list[Outcome]]:
    """Those that pass the op's own gate, and what became of the rest. No other may be fused."""
    alone = as_gated_alone(op)
    subject, picks = on_its_own(alone, dtype, within), [Pick(name) for name in op.variants]
    if may_fuse_invented(op):
        picks += subject.invented_picks(invented.written_formulas(alone))
    candidates = Candidates(subject)
    admitted = candidates.admit([Candidate((pick,)) for pick in picks])
    refused = [outcome for outcome in candidates.outcomes.values() if outcome.reason]
    return [built.candidate.picks[0] for built in admitted], refused


def search_among(labels: Mapping[lowering.Axis, str], subject: TensorSubject) -> SearchSpace:
    """One axis for each op in a formula, with its admitted variants."""
    axes, excluded = [], []
    for (op, dtype), label in labels.items():
        picks, refused = admitted_variants(op, dtype, subject)
        axes.append([replace(pick, site=label) for pick in picks])
        excluded += [replace(outcome, name=f"{label}={outcome.name}") for outcome in refused]
    as_written, tables = [] if labels else [Candidate(())], [LOOKUP] if subject.can_look_up else []
    return SearchSpace(axes, [*as_written, *tables], excluded)


def cheapest(op: Definition, picks: Iterable[Pick | None], within: TensorSubject) -> Pick:
    cost = Cost(within.backend.instructions, varying_by(op.accesses))
    operands = tree.arguments(["float32"] * op.arity)
    return min(filter(None, picks), key=lambda pick: cost(op.formula(pick, operands)))


def plainest_and_cheapest(
    root: Node,
    labels: Mapping[lowering.Axis, str],
    space: SearchSpace,
    subject: TensorSubject,
) -> tuple[Node, ...]:
    """Of a formula's combinations, the one to derive others from, and the one for them to beat."""
    if not all(space.axes):
        return ()
    pairs = zip(labels, space.axes, strict=True)
    lowest = [cheapest(op, picks, subject) for (op, _), picks in pairs]
    return tuple(
        lowering.lower(root, lowering.picked(labels, space.combined(picks)), subject.backend.device)
        for picks in ([axis[0] for axis in space.axes], lowest)
    )
