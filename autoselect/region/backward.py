"""The backward pass of a region: its formulas, and how their kernel is launched."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from autoselect.backends.layout import Layout
from autoselect.backends.protocol import Launch
from autoselect.core.calls import signature
from autoselect.core.errors import UnsupportedError
from autoselect.core.torch_internals import without_function_modes
from autoselect.formula import tree
from autoselect.formula.evaluation import evaluate
from autoselect.formula.program import Input
from autoselect.formula.terms import sites
from autoselect.formula.tree import Node
from autoselect.region import derivatives, lowering, references
from autoselect.region.differentiable import Gradients
from autoselect.region.dry_run import OutputSpec
from autoselect.region.region import Region

Item = TypeVar("Item")


@dataclass(frozen=True)
class Backward:
    """The gradients' inputs: the `kept` operands, the result if it is read, and its gradient."""

    wanted: Sequence[int]
    kept: list[int]
    reads_result: bool
    formulas: list[Node]

    @property
    def dtypes(self) -> list[torch.dtype]:
        return [getattr(torch, formula.dtype) for formula in self.formulas]

    def arguments(self, operands: Sequence[Item], result: Item, grad: Item) -> list[Item]:
        return [*(operands[k] for k in self.kept), *([result] if self.reads_result else []), grad]

    def layout(self, forward: Layout) -> Layout:
        return forward.reading(self.arguments(range(len(forward.accesses)), None, None))


def _read_by(formulas: Sequence[Node], operands: int) -> list[int]:
    inputs = {n.value for formula in formulas for n in tree.walk(formula) if n.op == "input"}
    return [k for k in range(operands) if k in inputs]


def backward_of(
    region: Region,
    inputs: Sequence[Input],
    wanted: Sequence[int],
    broadcast: Collection[int],
    spec: OutputSpec,
) -> Backward:
    users = [site.value for site in sites(region.written) if not site.value.built_in]
    if any(map(references.has_backward_of_its_own, users)):
        raise UnsupportedError("a reference has a backward pass of its own")
    root, count = region.differentiated, len(inputs)
    arguments = [tree.argument(k, dtype) for k, (dtype, _) in enumerate(inputs)]
    result, grad = tree.argument(count, root.dtype), tree.argument(count + 1, root.dtype)
    wide = derivatives.gradients(root, grad, [arguments[k] for k in wanted])
    # The gradient of a broadcast operand has yet to be summed, and its terms may not fit 16 bits.
    formulas = [
        tree.convert(formula, "float32" if k in broadcast else inputs[k].dtype)
        for k, formula in zip(wanted, wide, strict=True)
    ]
    kept = _read_by(formulas, count)
    # An operand that the original does not save would have to be copied.
    reads_result = spec.saves_result and not spec.saved.issuperset(kept)
    if reads_result:
        formulas = [tree.replaced(f, {root: result}) for f in formulas]
        kept = _read_by(formulas, count)
    order = [*kept, *([count] if reads_result else []), count + 1]
    renumbered = [
        tree.argument(order.index(k), argument.dtype) if k in order else argument
        for k, argument in enumerate([*arguments, result, grad])
    ]
    return Backward(wanted, kept, reads_result, [tree.substitute(f, renumbered) for f in formulas])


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


def _by_torch(backward: Backward, given: Sequence[Any]) -> list[torch.Tensor]:
    """The same formulas as torch calls, which autograd and vmap can follow."""
    grad = given[-1]

    def kept_whole(site: Node, args: list[Node]) -> Node:
        return tree.node("site", "float32", args, site.value)

    lowered = [lowering.lower(formula, kept_whole, grad.device) for formula in backward.formulas]
    # As in eager, each hangs on the result even if no value depends on that, as relu's does not.
    never, result = grad.new_zeros((), dtype=torch.bool), given[-2]
    return [torch.where(never, result, evaluate(formula, given)) for formula in lowered]


def by_kernel(
    backward: Backward,
    launch: Launch,
    layout: Layout,
    operands: Sequence[Any],
    can_read: Callable[[torch.Tensor], bool],
) -> Gradients:
    dtypes, count = backward.dtypes, len(operands)
    own_strides: list[Any] = [getattr(operand, "stride", tuple)() for operand in operands]
    strides: list[tuple[int, ...]] = backward.arguments(own_strides, layout.strides, layout.strides)
    forms = [_form(operands[k]) for k in backward.kept]

    def suits_kernels(given: Sequence[Any]) -> bool:
        """Not if the gradient is differentiated or batched, or a saved tensor has changed."""
        if torch.is_grad_enabled() or not signature(given):
            return False
        if list(map(_form, given[: len(forms)])) != forms:
            return False
        if backward.reads_result and _form(given[-2]) != _form(given[-1]):
            return False
        return all(can_read(x) for x in given if isinstance(x, torch.Tensor))

    def gradients(grad: torch.Tensor, saved: list[Any], result: Any) -> list[Any] | None:
        given = backward.arguments(saved, result, grad)
        if suits_kernels(given):
            given = list(map(_with_strides, given, strides))
            found = [layout.empty(dtype, grad.device) for dtype in dtypes]
            launch(*found, *given)
        elif backward.reads_result:  # The original's operands were not saved.
            with without_function_modes():  # As torch's own derivatives are.
                found = _by_torch(backward, given)
        else:
            return None
        by_position = dict(zip(backward.wanted, found, strict=True))
        return [by_position.get(k) for k in range(count)]

    return gradients
