"""The backward pass of a region: its formulas, and how their kernels are launched."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from autoselect.backends.layout import Layout
from autoselect.backends.protocol import Launch
from autoselect.formula import tree
from autoselect.formula.program import Input
from autoselect.formula.tree import Node
from autoselect.pointwise.differentiable import Gradients
from autoselect.pointwise.recognition import signature
from autoselect.region import derivatives
from autoselect.region.region import Region


@dataclass(frozen=True)
class Backward:
    """`kept` are the operands that the gradients read; the incoming gradient follows them."""

    wanted: Sequence[int]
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


def backward_of(region: Region, inputs: Sequence[Input], wanted: Sequence[int]) -> Backward:
    arguments = [tree.argument(k, dtype) for k, (dtype, _) in enumerate(inputs)]
    grad = tree.argument(len(inputs), region.written.dtype)
    wide = derivatives.gradients(region.recognised, grad, [arguments[k] for k in wanted])
    # The gradient of a broadcast operand has yet to be summed, and its terms may not fit 16 bits.
    formulas = [
        tree.convert(formula, inputs[k].dtype if inputs[k].access == "full" else "float32")
        for k, formula in zip(wanted, wide, strict=True)
    ]
    read = {node for formula in formulas for node in tree.walk(formula)}
    kept = [k for k, argument in enumerate(arguments) if argument in read]
    renumbered = [
        tree.argument(kept.index(k) if k in kept else len(kept), argument.dtype)
        for k, argument in enumerate([*arguments, grad])
    ]
    return Backward(wanted, kept, [tree.substitute(formula, renumbered) for formula in formulas])


def _with_strides(operand: Any, strides: tuple[int, ...]) -> Any:
    """A gradient may be expanded, and a saved tensor may have been copied or offloaded."""
    if not isinstance(operand, torch.Tensor) or operand.stride() == strides:
        return operand
    restored = operand.new_empty_strided(operand.shape, strides)
    distinct = tuple(slice(None if step else 1) for step in strides)
    restored[distinct].copy_(operand[distinct])
    return restored


def _form(operand: Any) -> object:
    return torch.is_tensor(operand) and (operand.shape, operand.dtype, operand.device)


def by_kernels(
    backward: Backward,
    launches: Sequence[Launch],
    layout: Layout,
    operands: Sequence[Any],
    can_read: Callable[[torch.Tensor], bool],
) -> Gradients:
    dtypes, count = backward.dtypes, len(operands)
    strides: list[tuple[int, ...]] = [
        getattr(operands[k], "stride", tuple)() for k in backward.kept
    ]

    forms = [_form(operands[k]) for k in backward.kept]

    def gradients(grad: torch.Tensor, saved: list[Any], result: object) -> list[Any] | None:
        given = [*(saved[k] for k in backward.kept), grad]
        # A gradient that is itself differentiated, or batched, is left to the original. So is a
        # saved tensor that a hook or `module.half()` has changed since the forward pass.
        if torch.is_grad_enabled() or not signature(given) or list(map(_form, given[:-1])) != forms:
            return None
        if not all(can_read(x) for x in given if isinstance(x, torch.Tensor)):
            return None
        given = list(map(_with_strides, given, [*strides, layout.strides]))
        found: list[Any] = [None] * count
        for k, dtype, launch in zip(backward.wanted, dtypes, launches, strict=True):
            found[k] = layout.empty(dtype, grad.device)
            launch(found[k], *given)
        return found

    return gradients
