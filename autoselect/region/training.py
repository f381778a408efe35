"""A region that needs gradients: forward and backward kernels, raced together against autograd."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from autoselect.backends.layout import Argument, Layout, analyse
from autoselect.backends.protocol import Backend, Kernel, Launch, LaunchSettings
from autoselect.digest import digest
from autoselect.errors import UnsupportedError
from autoselect.formula import tree
from autoselect.formula.program import Input, Program
from autoselect.pointwise import trial_data
from autoselect.pointwise.built import UNWRITTEN, Built
from autoselect.pointwise.differentiable import Differentiable
from autoselect.pointwise.recognition import Function
from autoselect.pointwise.rehearsal import own_autograd
from autoselect.region.backward import backward_of, by_kernels
from autoselect.region.cases import Case
from autoselect.region.expectation import Expectation
from autoselect.region.region import Region
from autoselect.region.subject import RegionSubject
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
        suffix = f", with the gradient of {', '.join(f'x{k}' for k in self.wanted)}"
        super().__init__(region, backend, operands, layout, tolerance, suffix)
        conduct = self.conduct(operands, layout)
        if conduct is None:
            raise UnsupportedError("the original raises on these operands")
        self.backward = backward_of(region, self.inputs, self.wanted, conduct)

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
        return UNWRITTEN if outputs is None else expected.judge(outputs[0], outputs[1:])

    def build(self, names: Sequence[str]) -> Sequence[Built | Exception]:
        return self.with_gradients(super().build(names))

    def with_gradients(self, forwards: Sequence[Built | Exception]) -> list[Built | Exception]:
        results = list(forwards)
        inputs = tuple(self.backward.arguments(self.inputs, Input(self.dtype), Input(self.dtype)))
        programs = {
            position: [
                Program(
                    tree.convert(self.lower(formula, picks_of(built.name)), formula.dtype), inputs
                )
                for formula in self.backward.formulas
            ]
            for position, built in enumerate(results)
            if isinstance(built, Built)
        }
        kernels = iter(self.backend.compile([p for group in programs.values() for p in group]))
        for position, group in programs.items():
            own, forward = [next(kernels) for _ in group], results[position]
            good = [kernel for kernel in own if not isinstance(kernel, Exception)]
            assert isinstance(forward, Built)
            failures = [kernel for kernel in own if isinstance(kernel, Exception)]
            results[position] = failures[0] if failures else _Trainable(self, forward, group, good)
        return results


class _Trainable(Built):
    subject: TrainingSubject

    def __init__(
        self,
        subject: TrainingSubject,
        forward: Built,
        programs: list[Program],
        kernels: list[Kernel],
    ) -> None:
        sources = digest(forward.code, [subject.backend.source(program) for program in programs])
        super().__init__(subject, forward.name, forward.program, sources, forward.kernel)
        self._forward, self._kernels = forward, kernels

    def launch(self, layout: Layout, launch_settings: LaunchSettings) -> Launch:
        return self._forward.launch(layout, launch_settings)

    def _launches(self, layout: Layout, settings: LaunchSettings) -> list[Launch]:
        backward_layout = self.subject.backward.layout(layout)
        return [kernel.bind(backward_layout, settings) for kernel in self._kernels]

    def outputs(
        self, operands: Sequence[Any], grad: torch.Tensor, layout: Layout, settings: LaunchSettings
    ) -> list[torch.Tensor] | None:
        """The result and the unsummed gradients. None if part of one was left unwritten."""
        backward, result = self.subject.backward, self.run(operands, layout, settings)
        gradients = [layout.empty(dtype, grad.device) for dtype in backward.dtypes]
        if result is None:
            return None
        given = backward.arguments(operands, result, grad)
        writes = zip(gradients, self._launches(layout, settings), strict=True)
        filled = all(trial_data.fills(out, partial(launch, out, *given)) for out, launch in writes)
        return [result, *gradients] if filled else None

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
        verdict = Expectation(subject.site, case, sample.of_output(grad)).judge(result, gradients)
        return self._served_gradients(grad, outputs[1:], settings) if verdict.passed else verdict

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
        launches = self._launches(layout, launch_settings)
        return Differentiable(
            super()._unchecked_plan(operands, layout, launch_settings),
            by_kernels(backward, launches, layout, operands, subject.backend.can_read),
            backward.kept,
            subject.region.original,
            conduct,
            operands,
        )

    def runner(self, settings: LaunchSettings) -> Runner:
        subject = self.subject
        run = self.as_served(subject.leaves(subject.trial_operands), subject.trial_layout, settings)
        return subject.round_trip(run)
