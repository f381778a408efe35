"""A region that needs gradients: forward and backward kernels, raced together against autograd."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch

from autoselect.backends.layout import Argument, Layout
from autoselect.backends.protocol import Backend, Kernel, LaunchSettings
from autoselect.digest import digest
from autoselect.errors import UnsupportedError
from autoselect.formula import tree
from autoselect.formula.evaluation import evaluate
from autoselect.formula.program import Input, Program
from autoselect.formula.tree import Node
from autoselect.model import derivatives, hard_inputs, lowering
from autoselect.model.subject import Region, RegionSubject, to_host64
from autoselect.pointwise import trial_data
from autoselect.pointwise.plan import signature
from autoselect.pointwise.subject import UNWRITTEN, Built
from autoselect.selection.gate import worst_of
from autoselect.selection.subject import Runner, picks_of
from autoselect.store.decision import Verdict
from autoselect.tolerance import Tolerance

Function = Callable[..., torch.Tensor]


@contextmanager
def _own_autograd(pack: Callable[[torch.Tensor], torch.Tensor] | None = None) -> Iterator[None]:
    """Hides our trial graphs from the caller's hooks, which activation checkpointing counts."""
    peek = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", lambda _: True)
    hooks = torch.autograd.graph.saved_tensors_hooks(pack or torch.Tensor.detach, lambda x: x)
    with torch.enable_grad(), hooks if pack or peek(True) else nullcontext():
        yield


@dataclass(frozen=True)
class _Backward:
    """`kept` are the operands that the gradients read; the incoming gradient follows them."""

    wanted: list[int]
    kept: list[int]
    formulas: list[Node]

    def layout(self, forward: Layout) -> Layout:
        return replace(
            forward,
            accesses=(*(forward.accesses[k] for k in self.kept), "full"),
            row_strides=(*(forward.row_strides[k] for k in self.kept), forward.columns),
        )


def _backward_of(region: Region, inputs: Sequence[Input], wanted: list[int]) -> _Backward:
    arguments = [tree.argument(k, dtype) for k, (dtype, _) in enumerate(inputs)]
    grad = tree.argument(len(inputs), region.written.dtype)
    formulas = derivatives.gradients(region.recognised, grad, [arguments[k] for k in wanted])
    read = {node for formula in formulas for node in tree.walk(formula)}
    kept = [k for k, argument in enumerate(arguments) if argument in read]
    renumbered = [
        tree.argument(kept.index(k) if k in kept else len(kept), argument.dtype)
        for k, argument in enumerate([*arguments, grad])
    ]
    return _Backward(wanted, kept, [tree.substitute(formula, renumbered) for formula in formulas])


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passes: tuple[Any, ...], *operands: Any) -> torch.Tensor:
        forward, ctx.backward_pass, kept = passes
        saved = [operands[k] for k in kept]
        ctx.numbers = [None if isinstance(x, torch.Tensor) else x for x in saved]
        ctx.save_for_backward(*(x if isinstance(x, torch.Tensor) else None for x in saved))
        return forward(*operands)  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        saved = [n if x is None else x for x, n in zip(ctx.saved_tensors, ctx.numbers, strict=True)]
        return (None, *ctx.backward_pass(saved, grad))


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
        self.backward = _backward_of(region, self.inputs, wanted)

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

    def autograd(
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
        self._dtypes = [getattr(torch, program.formula.dtype) for program in programs]
        self._copied = subject.copied_operands()

    def _gradients(
        self, operands: Sequence[Any], grad: torch.Tensor, layout: Layout, settings: LaunchSettings
    ) -> list[torch.Tensor] | None:
        backward, results = self.subject.backward, []
        for kernel, dtype in zip(self._kernels, self._dtypes, strict=True):
            out, launch = (
                layout.empty(dtype, grad.device),
                kernel.bind(backward.layout(layout), settings),
            )
            arguments = [out, *(operands[k] for k in backward.kept), grad]
            if not trial_data.fills(out, lambda: launch(*arguments)):  # noqa: B023
                return None
            results.append(out)
        return results

    def gate(self, settings: LaunchSettings) -> Verdict:
        subject, verdict = self.subject, super().gate(settings)
        if not verdict.passed:
            return verdict
        hard, layout, original, _ = subject.hard_case()
        ones = torch.ones_like(original)
        if "hard gradients" not in subject.scratch:
            subject.scratch["hard gradients"] = [
                subject.autograd(hard, ones, e) for e in (False, True)
            ]
        on_hard = self._gradients(hard, ones, layout, settings)
        grad = subject.incoming(subject.trial_layout)
        on_real = self._gradients(subject.timed_part, grad, subject.trial_layout, settings)
        if on_hard is None or on_real is None:
            return UNWRITTEN
        sample = trial_data.Sample(subject.trial_layout, grad.device)
        operands, grad = sample.of_operands(subject.timed_part), sample.of_output(grad)
        expected = [subject.autograd(operands, grad, exact) for exact in (False, True)]
        of_gradients = worst_of(
            [
                *(
                    hard_inputs.stays_finite(*case, hard)
                    for case in zip(on_hard, *subject.scratch["hard gradients"], strict=True)
                ),
                *(
                    subject.compare(operands, *case)
                    for case in zip(map(sample.of_output, on_real), *expected, strict=True)
                ),
            ]
        )
        if of_gradients.passed:
            return worst_of([verdict, of_gradients])
        return replace(of_gradients, reason=f"its gradient is {of_gradients.reason}")

    def plan(
        self, operands: Sequence[Any], layout: Layout, launch_settings: LaunchSettings
    ) -> Function:
        backward, copied, count = self.subject.backward, self._copied, len(operands)
        if any(trial_data.span(operands[k]) != operands[k].numel() for k in copied):
            raise UnsupportedError("a sliced operand would have to be copied for the backward pass")
        launches = [
            kernel.bind(backward.layout(layout), launch_settings) for kernel in self._kernels
        ]
        outputs = list(zip(backward.wanted, launches, self._dtypes, backward.formulas, strict=True))
        can_read = self.subject.backend.can_read

        def backward_pass(saved: list[Any], grad: torch.Tensor) -> list[torch.Tensor | None]:
            # A gradient that is itself differentiated, or batched, is left to torch.
            by_kernel = not torch.is_grad_enabled() and signature([grad]) and can_read(grad)
            if by_kernel and grad.stride() != layout.strides:
                grad = layout.empty(grad.dtype, grad.device).copy_(grad)
            gradients: list[torch.Tensor | None] = [None] * count
            for position, launch, dtype, formula in outputs:
                if by_kernel:
                    gradients[position] = out = layout.empty(dtype, grad.device)
                    launch(out, *map(_as_saved, saved, strides), grad)
                else:
                    gradients[position] = evaluate(formula, [*saved, grad])
            return gradients

        strides = [getattr(operands[k], "stride", tuple)() for k in backward.kept]
        passes = (super().plan(operands, layout, launch_settings), backward_pass, backward.kept)

        def run(*given: Any) -> torch.Tensor:
            held = [x.clone() if k in copied else x for k, x in enumerate(given)]
            return _Fused.apply(passes, *held)  # type: ignore[no-any-return]

        return run

    def runner(self, settings: LaunchSettings) -> Runner:
        subject = self.subject
        run = self.plan(subject.trial_operands, subject.trial_layout, settings)
        return subject.round_trip(lambda *operands: signature(operands) and run(*operands))  # type: ignore[arg-type,return-value]


def _as_saved(operand: Any, strides: tuple[int, ...]) -> Any:
    """Hooks that offload saved tensors may hand them back with other strides."""
    if not isinstance(operand, torch.Tensor) or operand.stride() == strides:
        return operand
    restored = operand.new_empty_strided(operand.shape, strides)
    distinct = tuple(slice(None if step else 1) for step in strides)
    restored[distinct].copy_(operand[distinct])
    return restored
