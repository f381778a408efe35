"""A region's forward and backward kernels, as one differentiable function."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from autoselect.backends.layout import Layout
from autoselect.backends.protocol import Launch
from autoselect.formula import tree
from autoselect.formula.evaluation import evaluate
from autoselect.formula.program import Input
from autoselect.formula.tree import Node
from autoselect.model import derivatives
from autoselect.model.subject import Region
from autoselect.pointwise.recognition import signature


@dataclass(frozen=True)
class Backward:
    """`kept` are the operands that the gradients read; the incoming gradient follows them."""

    wanted: list[int]
    kept: list[int]
    formulas: list[Node]

    @property
    def dtypes(self) -> list[torch.dtype]:
        return [getattr(torch, formula.dtype) for formula in self.formulas]

    def layout(self, forward: Layout) -> Layout:
        return replace(
            forward,
            accesses=(*(forward.accesses[k] for k in self.kept), "full"),
            row_strides=(*(forward.row_strides[k] for k in self.kept), forward.columns),
        )


def backward_of(region: Region, inputs: Sequence[Input], wanted: list[int]) -> Backward:
    arguments = [tree.argument(k, dtype) for k, (dtype, _) in enumerate(inputs)]
    grad = tree.argument(len(inputs), region.written.dtype)
    formulas = derivatives.gradients(region.recognised, grad, [arguments[k] for k in wanted])
    read = {node for formula in formulas for node in tree.walk(formula)}
    kept = [k for k, argument in enumerate(arguments) if argument in read]
    renumbered = [
        tree.argument(kept.index(k) if k in kept else len(kept), argument.dtype)
        for k, argument in enumerate([*arguments, grad])
    ]
    return Backward(wanted, kept, [tree.substitute(formula, renumbered) for formula in formulas])


def _with_strides(operand: Any, strides: tuple[int, ...]) -> Any:
    """A gradient may be expanded, and hooks that offload saved tensors may lay them out anew."""
    if not isinstance(operand, torch.Tensor) or operand.stride() == strides:
        return operand
    restored = operand.new_empty_strided(operand.shape, strides)
    distinct = tuple(slice(None if step else 1) for step in strides)
    restored[distinct].copy_(operand[distinct])
    return restored


class Differentiable:
    def __init__(
        self,
        forward: Callable[..., torch.Tensor],
        backward: Backward,
        launches: Sequence[Launch],
        layout: Layout,
        operands: Sequence[Any],
        copied: Sequence[int],
        can_read: Callable[[torch.Tensor], bool],
    ) -> None:
        self.forward, self.kept = forward, backward.kept
        self._backward, self._launches, self._layout = backward, launches, layout
        self._copied, self._can_read, self._count = copied, can_read, len(operands)
        self._dtypes = backward.dtypes
        self._strides = [getattr(operands[k], "stride", lambda: ())() for k in backward.kept]

    def __call__(self, *operands: Any) -> torch.Tensor:
        held = [x.clone() if k in self._copied else x for k, x in enumerate(operands)]
        return _apply(self, *held)

    def gradients(self, saved: Sequence[Any], grad: torch.Tensor) -> list[torch.Tensor | None]:
        # A gradient that is itself differentiated, or batched, is left to torch.
        if torch.is_grad_enabled() or not signature([grad]) or not self._can_read(grad):
            results = [evaluate(formula, [*saved, grad]) for formula in self._backward.formulas]
        else:
            operands = list(
                map(_with_strides, [*saved, grad], [*self._strides, self._layout.strides])
            )
            results = [self._layout.empty(dtype, grad.device) for dtype in self._dtypes]
            for out, launch in zip(results, self._launches, strict=True):
                launch(out, *operands)
        found = dict(zip(self._backward.wanted, results, strict=True))
        return [found.get(position) for position in range(self._count)]


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, region: Differentiable, *operands: Any) -> torch.Tensor:
        kept = [operands[k] for k in region.kept]
        ctx.region = region
        ctx.numbers = [None if isinstance(x, torch.Tensor) else x for x in kept]
        ctx.save_for_backward(*(x if isinstance(x, torch.Tensor) else None for x in kept))
        return region.forward(*operands)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        saved = [n if x is None else x for x, n in zip(ctx.saved_tensors, ctx.numbers, strict=True)]
        return (None, *ctx.region.gradients(saved, grad))


_apply: Callable[..., torch.Tensor] = _Fused.apply
