"""A region that needs gradients: forward and backward kernels, raced together against autograd."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from autoselect.backends.layout import Argument, Layout
from autoselect.backends.protocol import Backend, Kernel, Launch, LaunchSettings
from autoselect.digest import digest
from autoselect.errors import UnsupportedError
from autoselect.formula import tree
from autoselect.formula.evaluation import evaluate
from autoselect.formula.program import Input, Program
from autoselect.model import hard_inputs, lowering
from autoselect.model.autograd import Differentiable, backward_of
from autoselect.model.subject import Region, RegionSubject, to_host64
from autoselect.pointwise import trial_data
from autoselect.pointwise.built import UNWRITTEN, Built
from autoselect.pointwise.recognition import AsDispatched, Function
from autoselect.selection.gate import worst_of
from autoselect.selection.subject import Runner, picks_of
from autoselect.store.decision import Verdict
from autoselect.tolerance import Tolerance


@contextmanager
def _own_autograd(pack: Callable[[torch.Tensor], torch.Tensor] | None = None) -> Iterator[None]:
    """Hides our trial graphs from the caller's hooks, which activation checkpointing counts."""
    peek = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", lambda _: True)
    hooks = torch.autograd.graph.saved_tensors_hooks(pack or torch.Tensor.detach, lambda x: x)
    with torch.enable_grad(), hooks if pack or peek(True) else nullcontext():
        yield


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
        wanted = [k for k, x in enumerate(operands) if getattr(x, "requires_grad", False)]
        suffix = f", with the gradient of {', '.join(f'x{k}' for k in wanted)}"
        super().__init__(region, backend, operands, layout, tolerance, suffix)
        self.backward = backward_of(region, self.inputs, wanted)

    def _leaves(self, operands: Sequence[Any]) -> list[Any]:
        wanted = self.backward.wanted
        return [x.detach().requires_grad_() if k in wanted else x for k, x in enumerate(operands)]

    def copied_operands(self) -> list[int]:
        """Those we keep but eager would not: the caller is free to overwrite them afterwards."""
        saved: list[torch.Tensor] = []
        leaves = self._leaves([torch.ones(1, 2, dtype=getattr(torch, d)) for d, _ in self.inputs])
        with _own_autograd(lambda x: saved.append(x) or x):  # type: ignore[func-returns-value]
            evaluate(self.region.written, leaves, widen=False)
        addresses = {x.data_ptr() for x in saved}
        tensors = [k for k in self.backward.kept if self.inputs[k].access != "number"]
        return [k for k in tensors if leaves[k].data_ptr() not in addresses]

    def round_trip(self, function: Function) -> Runner:
        leaves = self._leaves(self.trial_operands)
        wanted = [leaves[k] for k in self.backward.wanted]
        grad = self.incoming(self.trial_layout)

        def run() -> object:
            with _own_autograd():
                return torch.autograd.grad(function(*leaves), wanted, grad)

        return run

    def incoming(self, layout: Layout) -> Any:
        empty = layout.empty(getattr(torch, self.dtype), self.backend.device)
        return trial_data.noise_like(empty, 99, positive=False)

    def incumbent_runner(self) -> Runner:
        return self.round_trip(self.region.original)

    def _autograd(
        self, operands: Sequence[Any], grad: torch.Tensor, exact: bool
    ) -> Sequence[torch.Tensor]:
        """Of the graph as written, with every operand at full shape, so that nothing is summed."""
        *operands, grad = to_host64([*operands, grad]) if exact else [*operands, grad]
        leaves = self._leaves(
            [x.expand(grad.shape) if isinstance(x, torch.Tensor) else x for x in operands]
        )
        with _own_autograd():
            result = evaluate(self.region.written, leaves, exact)
            return torch.autograd.grad(result, [leaves[k] for k in self.backward.wanted], grad)

    def expected_gradients(
        self, operands: Sequence[Any], grad: torch.Tensor
    ) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """For each wanted operand, eager's gradient and the true one."""
        eager, true = (self._autograd(operands, grad, exact) for exact in (False, True))
        return list(zip(eager, true, strict=True))

    def build(self, names: Sequence[str]) -> Sequence[Built | Exception]:
        results = list(super().build(names))
        inputs = (*(self.inputs[k] for k in self.backward.kept), Input(self.dtype))
        programs = {
            position: [
                Program(
                    tree.convert(
                        lowering.lower(f, self.region.axes, picks_of(built.name)), f.dtype
                    ),
                    inputs,
                )
                for f in self.backward.formulas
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
        self._kernels = kernels
        self._copied = subject.copied_operands()

    def _launches(self, layout: Layout, settings: LaunchSettings) -> list[Launch]:
        backward_layout = self.subject.backward.layout(layout)
        return [kernel.bind(backward_layout, settings) for kernel in self._kernels]

    def _gradients(
        self, operands: Sequence[Any], grad: torch.Tensor, layout: Layout, settings: LaunchSettings
    ) -> list[torch.Tensor] | None:
        """None if part of one was left unwritten."""
        backward = self.subject.backward
        results = [layout.empty(dtype, grad.device) for dtype in backward.dtypes]
        kept = [operands[k] for k in backward.kept]
        writes = zip(results, self._launches(layout, settings), strict=True)
        filled = all(
            trial_data.fills(out, partial(launch, out, *kept, grad)) for out, launch in writes
        )
        return results if filled else None

    def _on_hard_inputs(self, settings: LaunchSettings) -> Verdict:
        subject = self.subject
        hard, layout, original, _ = subject.hard_case()
        ones = torch.ones_like(original)
        if "gradients" not in subject.scratch:
            subject.scratch["gradients"] = subject.expected_gradients(hard, ones)
        results = self._gradients(hard, ones, layout, settings)
        if results is None:
            return UNWRITTEN
        cases = zip(results, subject.scratch["gradients"], strict=True)
        return worst_of(
            [hard_inputs.stays_finite(got, eager, true, hard) for got, (eager, true) in cases]
        )

    def _on_callers_inputs(self, settings: LaunchSettings) -> Verdict:
        subject, layout = self.subject, self.subject.trial_layout
        grad = subject.incoming(layout)
        results = self._gradients(subject.timed_part, grad, layout, settings)
        if results is None:
            return UNWRITTEN
        sample = trial_data.Sample(layout, grad.device)
        operands = sample.of_operands(subject.timed_part)
        expected = subject.expected_gradients(operands, sample.of_output(grad))
        cases = zip(map(sample.of_output, results), expected, strict=True)
        return worst_of(
            [subject.compare(operands, got, eager, true) for got, (eager, true) in cases]
        )

    def gate(self, settings: LaunchSettings) -> Verdict:
        verdict = super().gate(settings)
        if not verdict.passed:
            return verdict
        of_gradients = worst_of([self._on_hard_inputs(settings), self._on_callers_inputs(settings)])
        if of_gradients.passed:
            return worst_of([verdict, of_gradients])
        return replace(of_gradients, reason=f"in its gradient, {of_gradients.reason}")

    def plan(
        self, operands: Sequence[Any], layout: Layout, launch_settings: LaunchSettings
    ) -> Function:
        if any(trial_data.span(operands[k]) != operands[k].numel() for k in self._copied):
            raise UnsupportedError("a sliced operand would have to be copied for the backward pass")
        forward = super().plan(operands, layout, launch_settings)
        launches, subject = self._launches(layout, launch_settings), self.subject
        can_read = subject.backend.can_read
        return Differentiable(
            forward, subject.backward, launches, layout, operands, self._copied, can_read
        )

    def runner(self, settings: LaunchSettings) -> Runner:
        run = self.plan(self.subject.trial_operands, self.subject.trial_layout, settings)
        return self.subject.round_trip(AsDispatched(run))
