"""A region on given operands: its ops' variants are chosen together, and judged as a whole."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from autoselect.backends.layout import Argument, Layout, analyse
from autoselect.backends.protocol import Backend, LaunchSettings
from autoselect.digest import digest
from autoselect.dtypes import FLOATS
from autoselect.formula import tree
from autoselect.formula.evaluation import evaluate
from autoselect.formula.tree import Node
from autoselect.model import hard_inputs, idioms, lowering
from autoselect.op.definition import Definition
from autoselect.op.subject import OpSubject
from autoselect.pointwise import trial_data
from autoselect.pointwise.built import UNWRITTEN, Built
from autoselect.pointwise.subject import LOOKUP, PointwiseSubject
from autoselect.selection import storage
from autoselect.selection.candidates import Field
from autoselect.selection.gate import flat64, tensor_errors
from autoselect.selection.subject import Formulations, Runner, picks_of
from autoselect.store.decision import Outcome, Verdict
from autoselect.tolerance import Tolerance, bound_for


@dataclass(frozen=True, eq=False)
class Region:
    """`written` is the chain step by step, and `original` runs those very torch calls."""

    written: Node
    operands: int
    original: Callable[..., torch.Tensor]
    spelling: tuple[str, ...]
    destination: int | None
    location: str | None

    @functools.cached_property
    def recognised(self) -> Node:
        return idioms.recognise(self.written)

    @functools.cached_property
    def axes(self) -> dict[lowering.Axis, str]:
        return lowering.axes(self.recognised)

    @functools.cached_property
    def name(self) -> str:
        in_place = "" if self.destination is None else f", into x{self.destination}"
        return lowering.describe(self.recognised, self.operands) + in_place

    @functools.cached_property
    def _structure(self) -> str:
        dtypes = [node.dtype for node in tree.walk(self.written)]
        return digest(lowering.describe(self.written, self.operands), dtypes, self.spelling)

    @property
    def source_digest(self) -> str:
        return digest(self._structure, [op.source_digest for op, _ in self.axes])


def to_host64(operands: Sequence[Argument]) -> list[Any]:
    return [x.detach().cpu().double() if isinstance(x, torch.Tensor) else x for x in operands]


class RegionSubject(PointwiseSubject):
    kind = "region"

    def __init__(
        self,
        region: Region,
        backend: Backend,
        operands: Sequence[Argument],
        layout: Layout,
        tolerance: str | Tolerance,
        suffix: str = "",
    ) -> None:
        name, dtype = region.name + suffix, region.written.dtype
        super().__init__(name, region.source_digest, dtype, backend, operands, layout, tolerance)
        self.region, self.location, self.destination = region, region.location, region.destination
        # The original is no more precise than the narrowest of its steps.
        computed = [n.dtype for n in tree.walk(region.written) if n.args and n.dtype in FLOATS]
        self.narrowest = max(computed, key=lambda dtype: FLOATS[dtype].epsilon)
        slack = max(op.atol for op, _ in region.axes)
        self.bound = bound_for(tolerance, self.narrowest, slack)

    def _admitted(self, op: Definition, dtype: str) -> tuple[list[str], list[Outcome]]:
        """A variant that fails its own op's gate has no place in a region."""
        full = torch.empty(64, 64, dtype=getattr(torch, dtype), device=self.backend.device)
        operands = [full, full[:, :1]] if op.name == "normalise" else [full] * (op.arity or 1)
        layout = analyse(operands)
        assert layout is not None
        field = Field(OpSubject(op, self.backend, operands, layout, self.tolerance))
        names = field.admit(list(op.variants))
        return names, [outcome for outcome in field.outcomes.values() if outcome.name not in names]

    def formulations(self) -> Formulations:
        axes: dict[str, list[str]] = {}
        excluded: list[Outcome] = []
        for (op, dtype), label in self.region.axes.items():
            axes[label], refused = self._admitted(op, dtype)
            excluded += [replace(outcome, name=f"{label}={outcome.name}") for outcome in refused]
        return Formulations(axes, [LOOKUP] if self.can_look_up else [], excluded)

    def formula(self, name: str) -> Node:
        return lowering.lower(self.region.recognised, self.region.axes, picks_of(name))

    def incumbent_runner(self) -> Runner:
        return functools.partial(self.region.original, *self.timed_operands())

    def reference(self, *operands: Any) -> torch.Tensor:
        return evaluate(self.region.written, operands, exact=True)

    def compare(
        self,
        operands: Sequence[Argument],
        result: torch.Tensor,
        original: torch.Tensor,
        truth: torch.Tensor,
    ) -> Verdict:
        got, theirs, expected = (flat64(x, result.shape) for x in (result, original, truth))
        errors = tensor_errors(got, expected, self.bound, self.narrowest)
        if result is not original:
            agreement = tensor_errors(got, theirs, self.bound, self.narrowest)
            errors = np.where((errors > 1) & (agreement <= 1), agreement, errors)
        return hard_inputs.verdict_on(errors, got, expected, operands, result.shape)

    def judge(self, operands: Sequence[Argument], result: torch.Tensor | None) -> Verdict:
        original = evaluate(self.region.written, operands)
        truth = self.reference(*to_host64(operands))
        return self.compare(operands, original if result is None else result, original, truth)

    def hard_case(self) -> tuple[list[Argument], Layout, torch.Tensor, torch.Tensor]:
        if "hard" not in self.scratch:
            operands = hard_inputs.hard_operands(self.operands, self.layout, self.bound)
            layout = analyse(operands, self.layout.reduces)
            original = evaluate(self.region.written, operands)
            self.scratch["hard"] = operands, layout, original, self.reference(*to_host64(operands))
        return self.scratch["hard"]  # type: ignore[no-any-return]

    def gate(self, built: Built, launch_settings: LaunchSettings) -> Verdict:
        def on_hard_inputs() -> Verdict:
            operands, layout, original, truth = self.hard_case()
            result = built.run(operands, layout, launch_settings)
            if result is None:
                return UNWRITTEN
            return hard_inputs.stays_finite(result, original, truth, operands)

        verdict = storage.verdict(self.verdict_name(built.code, launch_settings), on_hard_inputs)
        if not verdict.passed:
            return verdict
        return built.check(self.timed_part, self.trial_layout, launch_settings)

    def incumbent_error(self) -> float | None:
        sample = trial_data.Sample(self.trial_layout, self.backend.device)
        return self.judge(sample.of_operands(self.timed_part), None).error
