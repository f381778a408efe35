"""A region that needs gradients: forward and backward kernels, raced together against autograd."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from autoselect.backends.layout import Argument, Layout, analyse
from autoselect.backends.protocol import Backend, Kernel, Launch, LaunchSettings
from autoselect.catalogue.subject import variant_formula
from autoselect.digest import digest
from autoselect.errors import UnsupportedError
from autoselect.formula import tree
from autoselect.formula.program import Input, Program
from autoselect.formula.tree import Node
from autoselect.pointwise import trial_data
from autoselect.pointwise.built import UNWRITTEN, Built
from autoselect.pointwise.differentiable import Differentiable
from autoselect.pointwise.recognition import Function
from autoselect.pointwise.rehearsal import own_autograd
from autoselect.region.backward import backward_of, by_kernel
from autoselect.region.cases import Case
from autoselect.region.expectation import Expectation
from autoselect.region.region import Region
from autoselect.region.subject import RegionSubject
from autoselect.selection.gate import without_values
from autoselect.selection.subject import Runner, picks_of
from autoselect.store.decision import Verdict
from autoselect.tolerance import Tolerance


class TrainingSubject(RegionSubject):
    can_look_up = False

    def __init__(
        self,
        region: Region,
        backend: Backend,
        operands: Sequence[Argument],
        layout: Layout,
        tolerance: str | Tolerance,
    ) -> None:
        """Raises UnsupportedError where the gradient must be left to autograd."""
        self.wanted = [k for k, x in enumerate(operands) if getattr(x, "requires_grad", False)]
        counts = {k: x.numel() for k, x in enumerate(operands) if isinstance(x, torch.Tensor)}
        whole = {k for k, access in enumerate(layout.accesses) if access == "full"}
        # Such as a mask that all heads share, which is read as if it were whole.
        shared = {k for k in whole if counts[k] < layout.elements}
        names = (f"x{k} summed" if k in shared else f"x{k}" for k in self.wanted)
        suffix = f", with the gradient of {', '.join(names)}"
        super().__init__(region, backend, operands, layout, tolerance, suffix)
        conduct = self.conduct(operands, layout)
        if conduct is None:
            raise UnsupportedError("the original raises on these operands")
        broadcast = counts.keys() - (whole - shared)
        self.backward = backward_of(region, self.inputs, self.wanted, broadcast, conduct)

    def leaves(self, operands: Sequence[Any]) -> list[Any]:
        wanted = self.wanted
        return [x.detach().requires_grad_() if k in wanted else x for k, x in enumerate(operands)]

    def round_trip(self, function: Function) -> Runner:
        leaves = self.leaves(self.trial_operands)
        wanted = [leaves[k] for k in self.wanted]
        grad = self.incoming(self.trial_layout)

        def run() -> object:
            with own_autograd():
                return torch.autograd.grad(function(*leaves), wanted, grad)

        return run

    def incoming(self, layout: Layout) -> Any:
        empty = layout.empty(getattr(torch, self.dtype), self.backend.device)
        return trial_data.noise_like(empty, 99, positive=False)

    def incumbent_runner(self) -> Runner:
        return self.round_trip(self.region.original)

    def expect(self, case: Case, by_value: bool = True) -> Expectation:
        layout = analyse(case, self.layout.reduces)
        assert layout is not None
        grad = self.incoming(layout)
        return Expectation(self.site, case, grad if by_value else grad.fill_(1), by_value)

    def attempt(self, built: Built, expected: Expectation, settings: LaunchSettings) -> Verdict:
        assert isinstance(built, _Trainable) and expected.grad is not None
        outputs = built.outputs(expected.case, expected.grad, expected.layout, settings)
        return UNWRITTEN if outputs is None else expected.judge(outputs[:1], outputs[1:])

    def build(self, names: Sequence[str]) -> Sequence[Built | Exception]:
        return self.with_gradients(super().build(names))

    def _backward_program(self, name: str) -> Program:
        picks = picks_of(name)

        def variant(site: Node, args: list[Node]) -> Node:
            """An op that the forward pass has no pick for gets its first precise variant."""
            label = self.region.axes.get((site.value, site.dtype), "")
            names = [picks[label]] if label in picks else self._admitted(site.value, site.dtype)[0]
            if not names:
                raise UnsupportedError(f"no variant of {site.value.name} is precise enough")
            return variant_formula(site.value, names[0], args)

        lowered = [tree.convert(self.lower(f, variant), f.dtype) for f in self.backward.formulas]
        inputs = self.backward.arguments(self.inputs, Input(self.dtype), Input(self.dtype))
        return Program(tree.together(lowered), tuple(inputs))

    def with_gradients(self, forwards: Sequence[Built | Exception]) -> list[Built | Exception]:
        """One more kernel for each, which writes all the gradients."""
        programs = {b: self._backward_program(b.name) for b in forwards if isinstance(b, Built)}
        kernels = dict(zip(programs, self.backend.compile(list(programs.values())), strict=True))

        def trainable(forward: Built) -> Built | Exception:
            if isinstance(kernel := kernels[forward], Exception):
                return kernel
            return _Trainable(self, forward, self.backend.source(programs[forward]), kernel)

        return [trainable(built) if isinstance(built, Built) else built for built in forwards]


class _Trainable(Built):
    subject: TrainingSubject

    def __init__(
        self, subject: TrainingSubject, forward: Built, backward_source: str, backward: Kernel
    ) -> None:
        sources = digest(forward.code, backward_source)
        super().__init__(subject, forward.name, forward.program, sources, forward.kernel)
        self._forward, self._backward = forward, backward

    def launch(self, layout: Layout, launch_settings: LaunchSettings) -> Launch:
        return self._forward.launch(layout, launch_settings)

    def _backward_launch(self, layout: Layout, settings: LaunchSettings) -> Launch:
        return self._backward.bind(self.subject.backward.layout(layout), settings)

    def outputs(
        self, operands: Sequence[Any], grad: torch.Tensor, layout: Layout, settings: LaunchSettings
    ) -> list[torch.Tensor] | None:
        """The result and the unsummed gradients. None if part of one was left unwritten."""
        backward, results = self.subject.backward, self.run(operands, layout, settings)
        if results is None:
            return None
        gradients = [layout.empty(dtype, grad.device) for dtype in backward.dtypes]
        given = backward.arguments(operands, results[0], grad)
        write = partial(self._backward_launch(layout, settings), *gradients, *given)
        return [*results, *gradients] if trial_data.fills(gradients, write) else None

    def confirm(self, settings: LaunchSettings) -> Verdict:
        verdict = super().confirm(settings)
        if not verdict.passed:
            return verdict
        subject, layout = self.subject, self.subject.trial_layout
        grad = subject.incoming(layout)
        outputs = self.outputs(subject.timed_part, grad, layout, settings)
        if outputs is None:
            return UNWRITTEN
        sample = trial_data.Sample(layout, grad.device)
        case = sample.of_operands(subject.timed_part)
        result, *gradients = map(sample.of_output, outputs)
        verdict = Expectation(subject.site, case, sample.of_output(grad)).judge([result], gradients)
        if not verdict.passed:
            return without_values(verdict)
        return self._served_gradients(grad, outputs[1:], settings)

    def _served_gradients(
        self, grad: torch.Tensor, terms: Sequence[torch.Tensor], settings: LaunchSettings
    ) -> Verdict:
        """Whether autograd, given our function, ends with what the kernels were seen to write."""
        subject = self.subject
        leaves = subject.leaves(subject.timed_part)
        wanted = [leaves[k] for k in subject.wanted]
        with own_autograd():
            result = self.as_served(leaves, subject.trial_layout, settings)(*leaves)
        served = torch.autograd.grad(result, wanted, grad)
        for got, unsummed in zip(served, terms, strict=True):
            expected = unsummed.sum_to_size(got.shape).to(got.dtype)
            # Loose, since a device may sum in another order each time.
            slack = 0.02 * float(expected.nan_to_num(0, 0, 0).abs().max())
            if not torch.allclose(got, expected, rtol=0, atol=slack, equal_nan=True):
                return Verdict(None, "through autograd, it gives other gradients than its kernels")
        return Verdict(0.0)

    def _unchecked_plan(
        self, operands: Sequence[Any], layout: Layout, launch_settings: LaunchSettings
    ) -> Function:
        subject, backward = self.subject, self.subject.backward
        conduct = subject.conduct(operands, layout)
        if conduct is None:
            raise UnsupportedError("the original raises on these operands")
        launch = self._backward_launch(layout, launch_settings)
        return Differentiable(
            super()._unchecked_plan(operands, layout, launch_settings),
            by_kernel(backward, launch, layout, operands, subject.backend.can_read),
            backward.kept,
            subject.region.original,
            conduct,
            operands,
        )

    def runner(self, settings: LaunchSettings) -> Runner:
        subject = self.subject
        run = self.as_served(subject.leaves(subject.trial_operands), subject.trial_layout, settings)
        return subject.round_trip(run)
