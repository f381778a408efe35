"""An op on given operands: its variants as formulations, judged value by value."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import repeat
from typing import Any

import torch

from autoselect.backends.layout import Layout, analyse
from autoselect.backends.protocol import Backend, LaunchSettings
from autoselect.catalogue import parameters, published
from autoselect.catalogue.definition import Definition, gate_of
from autoselect.digest import digest
from autoselect.dtypes import HALVES, dtype_name
from autoselect.errors import UnsupportedError
from autoselect.formula import text, tree
from autoselect.formula.program import Program
from autoselect.formula.tree import Node
from autoselect.pointwise.built import UNWRITTEN, Built
from autoselect.pointwise.recognition import AsDispatched
from autoselect.pointwise.rehearsal import Conduct
from autoselect.pointwise.subject import LOOKUP, PointwiseSubject
from autoselect.selection import storage
from autoselect.selection.candidates import Field
from autoselect.selection.gate import Standard, worst_of
from autoselect.selection.subject import Formulations, Runner
from autoselect.store.decision import Outcome, Verdict
from autoselect.store.miss import Miss
from autoselect.tolerance import Tolerance

# Marks a candidate that computes in its 16-bit input's dtype instead of widening it.
IN_HALF = ":half"


def variant_formula(op: Definition, name: str, arguments: Sequence[Node]) -> Node:
    jit = op.variants.get(name.removesuffix(IN_HALF))
    if jit is None:
        raise UnsupportedError(f"{op.name} has no variant named {name}")
    if not name.endswith(IN_HALF):
        arguments = [tree.convert(argument, "float32") for argument in arguments]
    return op.read(jit, tuple(arguments))


class OpSubject(PointwiseSubject):
    kind = "op"
    table_source = "the reference in float64"

    def __init__(
        self,
        op: Definition,
        backend: Backend,
        operands: Sequence[torch.Tensor],
        layout: Layout,
        tolerance: str | Tolerance,
    ) -> None:
        dtype = dtype_name(operands[0].dtype)
        self.op, self.incumbent = op, op.incumbent
        source, gate = op.source_digest, gate_of([op])
        self.parameters = tuple(op.unusual_parameters)
        super().__init__(op.name, source, gate, dtype, backend, operands, layout, tolerance)

    @property
    def may_share_faults(self) -> bool:
        """A user's reference is what we replace, so its own overflow is no fault of a variant."""
        return not self.op.built_in

    def conduct(self, operands: Sequence[Any], layout: Layout) -> Conduct | None:
        return self.op.conduct(operands, layout.shape)

    def formulations(self) -> Formulations:
        names = list(self.op.variants)
        if self.dtype in HALVES and not self.op.reduces:  # A sum in 16 bits is never precise.
            names += [
                name + IN_HALF
                for name in names
                if self.backend.computes_in_half(Program(self.formula(name + IN_HALF), self.inputs))
            ]
        gains = published.gains(self.op.name, self.dtype) if self.op.built_in else {}
        # Of two that are the same program the first races, so this order also decides names.
        names.sort(key=lambda name: name.removesuffix(IN_HALF) not in gains)
        extras = [LOOKUP] if self.can_look_up else []
        return Formulations({"variant": names}, extras, labelled=False, published_gains=gains)

    def formula(self, name: str) -> Node:
        arguments = [tree.argument(k, self.dtype) for k in range(len(self.inputs))]
        return variant_formula(self.op, name, arguments)

    def describe(self, name: str, formula: Node) -> str:
        jit = self.op.variants[name.removesuffix(IN_HALF)]
        arguments = tuple(tree.argument(k, "float32") for k in range(self.op.arity))
        pairs = zip(jit.fn.__code__.co_varnames, self.op.constants or repeat(None), strict=False)
        return text.one_line(self.op.read(jit, arguments), [n for n, c in pairs if c is None])

    def dispatched_incumbent(self) -> Runner:
        return self.on_trial_operands(AsDispatched(self.op.incumbent, is_incumbent=True))

    def reference(self, *operands: Any) -> torch.Tensor:
        return self.op.reference(*operands)

    def table(self, every_value: torch.Tensor) -> torch.Tensor:
        return self.reference(every_value.double())

    def _probes(self) -> list[tuple[list[torch.Tensor], Standard]]:
        if "probes" not in self.scratch:
            cases = []
            for made, kinds in self.op.probes(
                self.dtype, self.layout.accesses, self.layout.columns
            ):
                operands = [operand.to(self.backend.device) for operand in made]
                cases.append((operands, self.op.standard(operands, self.tolerance, kinds)))
            self.scratch["probes"] = cases
        return self.scratch["probes"]  # type: ignore[no-any-return]

    def verdict_name(self, code: str, launch_settings: LaunchSettings | None = None) -> str:
        return digest(super().verdict_name(code, launch_settings), self.op.may_be_inexact)

    def gate(self, built: Built, launch_settings: LaunchSettings) -> Verdict:
        def judge() -> Verdict:
            verdicts = []
            for operands, standard in self._probes():
                layout = analyse(operands, self.op.reduces)
                assert layout is not None
                results = built.run(operands, layout, launch_settings)
                if results is None:
                    return UNWRITTEN
                verdicts.append(standard.judge(results[0], self.may_share_faults))
            return worst_of(verdicts)

        return storage.verdict(self.verdict_name(built.code, launch_settings), judge)

    def judge(self, operands: Sequence[Any], results: Sequence[torch.Tensor]) -> Verdict:
        standard = self.op.standard(operands, self.tolerance).of_a_sample()
        return standard.judge(results[0], self.may_share_faults)

    def incumbent_error(self) -> float | None:
        def judge() -> Verdict:
            return worst_of([standard.judge(None) for _, standard in self._probes()])

        return storage.verdict(self.verdict_name("incumbent"), judge).error

    def miss(self) -> Miss:
        return replace(super().miss(), constants=parameters.to_text(self.op.constants))


def admitted_variants(
    op: Definition, dtype: str, backend: Backend, tolerance: str | Tolerance, columns: int = 64
) -> tuple[list[str], list[Outcome]]:
    """Those that pass the op's own gate, and what became of the rest. No other may be fused."""
    alone = op.usual if op.built_in else op
    if alone.may_be_inexact:
        alone = replace(alone, may_be_inexact=False)
    operands = alone.example((2, columns if op.reduces else 64), dtype, backend.device)
    layout = analyse(operands, op.reduces)
    assert layout is not None
    field = Field(OpSubject(alone, backend, operands, layout, tolerance))
    names = field.admit(list(op.variants))
    return names, [outcome for outcome in field.outcomes.values() if outcome.name not in names]
