"""A region that needs gradients: forward and backward kernels, raced together against autograd."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from autoselect.backends.layout import Layout
from autoselect.backends.protocol import LaunchSettings
from autoselect.catalogue.definition import Definition
from autoselect.core.autograd import own_autograd
from autoselect.core.calls import Function
from autoselect.core.digest import digest
from autoselect.core.errors import UnsupportedError
from autoselect.formula import tree
from autoselect.formula.program import Program
from autoselect.formula.tree import Node
from autoselect.precision import trial_data
from autoselect.precision.agreement import agree_despite_order, is_sum_of
from autoselect.precision.gate import Oracle
from autoselect.precision.regions import RegionOracle
from autoselect.precision.verdict import UNWRITTEN, Verdict, without_values
from autoselect.region.backward import backward_of, by_kernel
from autoselect.region.built import BuiltKernel
from autoselect.region.call import Call
from autoselect.region.differentiable import Differentiable
from autoselect.region.op_subject import admitted_variants, cheapest
from autoselect.region.region import Region
from autoselect.region.subject import RegionSubject
from autoselect.selection.recipe import Candidate
from autoselect.selection.subject import Built, Runner


class TrainingSubject(RegionSubject):
    can_look_up = False

    def __init__(self, region: Region, call: Call) -> None:
        """Raises UnsupportedError where the gradient must be left to autograd."""
        operands, layout = call.operands, call.layout
        self.wanted = [k for k, x in enumerate(operands) if getattr(x, "requires_grad", False)]
        counts = {k: x.numel() for k, x in enumerate(operands) if isinstance(x, Tensor)}
        whole = {k for k, access in enumerate(layout.accesses) if access == "full"}
        # Such as a mask that all heads share, which is read as if it were whole.
        shared = {k for k in whole if counts[k] < layout.elements}
        names = (f"x{k} summed" if k in shared else f"x{k}" for k in self.wanted)
        suffix = f", with the gradient of {', '.join(names)}"
        super().__init__(region, call, suffix)
        broadcast, spec = counts.keys() - (whole - shared), self.output_spec(operands, layout)
        self.backward = backward_of(region, self.inputs, self.wanted, broadcast, spec)

    def _as_autograd_gives(self, grad: Tensor) -> Tensor:
        spec = self.output_spec(self.leaves(self.trial_operands), self.trial_layout)
        return grad.reshape(spec.form(self.trial_layout)[0]).to(spec.dtype)

    def on_trial_operands(self, function: Function) -> Runner:
        """Forward and backward."""
        leaves = self.leaves(self.trial_operands)
        wanted = [leaves[k] for k in self.wanted]
        grad = self._as_autograd_gives(self.rule.incoming_gradient(self.trial_layout))

        def run() -> object:
            with own_autograd():
                return torch.autograd.grad(function(*leaves), wanted, grad)

        return run

    def runner(self, built: BuiltKernel, settings: LaunchSettings) -> Runner:
        run = self.function(built, settings, self.leaves(self.trial_operands), self.trial_layout)
        return self.on_trial_operands(self.as_served(run))

    def build(self, candidates: Sequence[Candidate]) -> Sequence[BuiltKernel | Exception]:
        return self.with_gradients(super().build(candidates))

    def _backward_program(self, candidate: Candidate) -> Program:
        by_label = {pick.site: pick for pick in candidate.picks if pick.site}

        def variant(site: Node, args: list[Node]) -> Node:
            """An op that the forward pass has no pick for gets its cheapest precise variant."""
            op: Definition = site.value
            if pick := by_label.get(self.region.axes.get((op, site.dtype), "")):
                return op.formula(pick, args)
            # Another machine may have invented others, and must build this very kernel.
            picks = [pick for pick in admitted_variants(op, site.dtype, self)[0] if not pick.form]
            if not picks:
                raise UnsupportedError(f"no variant of {op.name} is precise enough")
            return op.formula(cheapest(op, picks, self), args)

        lowered = [tree.convert(self.lower(f, variant), f.dtype) for f in self.backward.formulas]
        inputs = self.backward.inputs(self.inputs, self.dtype)
        return Program(tree.together(lowered), inputs, self.backward.extents)

    def with_gradients(
        self, forwards: Sequence[BuiltKernel | Exception]
    ) -> list[BuiltKernel | Exception]:
        """One more kernel for each, which writes all the gradients."""
        programs = {
            b: self._backward_program(b.candidate) for b in forwards if isinstance(b, Built)
        }
        kernels = dict(zip(programs, self.backend.compile(list(programs.values())), strict=True))

        def trainable(forward: BuiltKernel) -> BuiltKernel | Exception:
            if isinstance(kernel := kernels[forward], Exception):
                return kernel
            code = digest(digest(forward.code, self.backend.source(programs[forward])))
            return replace(forward, code=code, backward=(self.backward, kernel))

        return [trainable(built) if isinstance(built, Built) else built for built in forwards]

    def machine_code(self, built: BuiltKernel, settings: LaunchSettings) -> str:
        assert built.backward
        backward, kernel = built.backward
        of_gradients = kernel.machine_code(backward.layout(self.layout), settings)
        return digest(super().machine_code(built, settings), of_gradients)

    def results_for(
        self, built: BuiltKernel, settings: LaunchSettings, oracle: Oracle
    ) -> list[Tensor] | None:
        assert isinstance(oracle, RegionOracle) and oracle.grad is not None
        return built.run_with_gradients(oracle.operands, oracle.grad, oracle.layout, settings)

    def confirm(self, built: BuiltKernel, settings: LaunchSettings) -> Verdict:
        if not (verdict := super().confirm(built, settings)).passed:
            return verdict
        layout = self.trial_layout
        incoming = self.rule.incoming_gradient(layout).to(getattr(torch, self.dtype))
        grad, extent = self.backward.of_each_term(incoming, layout), self.region.extent
        outputs = built.run_with_gradients(self.timed_part, grad, layout, settings)
        if outputs is None:
            return UNWRITTEN
        (result, *gradients), sample = outputs, trial_data.Sample(layout, grad.device)
        given = sample.of_operands(self.timed_part), sample.of_output(grad, extent)
        seen = [sample.of_output(result, layout.with_terms.stored(extent))]
        verdict = self.rule.on_sample(*given).judge([*seen, *map(sample.of_output, gradients)])
        if not verdict.passed:
            return without_values(verdict)
        # Autograd, given our function, must end with what the kernels were seen to write.
        leaves = self.leaves(self.timed_part)
        with own_autograd():
            result = self.as_served(self.function(built, settings, leaves, layout))(*leaves)
        wanted = [leaves[k] for k in self.wanted]
        served = torch.autograd.grad(result, wanted, self._as_autograd_gives(incoming))
        for got, terms in zip(served, gradients, strict=True):
            if not (agree_despite_order if got.shape == terms.shape else is_sum_of)(got, terms):
                return Verdict(None, "through autograd, it gives other gradients than its kernels")
        return Verdict(0.0)

    def unchecked_function(
        self, built: BuiltKernel, settings: LaunchSettings, operands: Sequence[Any], layout: Layout
    ) -> Function:
        assert built.backward
        (backward, kernel), spec = built.backward, self.output_spec(operands, layout)
        return Differentiable(
            super().unchecked_function(built, settings, operands, layout),
            by_kernel(backward, kernel, settings, layout, operands, self.backend.can_read),
            backward.kept,
            self.region.original,
            spec,
            operands,
            self.region.label,
            self.region.private,
        )
