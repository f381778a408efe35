"""The backward pass of a region: its formulas, and how their kernel is launched."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from autoselect.backends.layout import Layout
from autoselect.backends.protocol import Kernel, LaunchSettings
from autoselect.catalogue import row_ops
from autoselect.core.calls import signature
from autoselect.core.errors import UnsupportedError
from autoselect.core.torch_internals import without_function_modes
from autoselect.formula import tree
from autoselect.formula.evaluation import evaluate
from autoselect.formula.program import READ_AS, TOTALS, Access, Extent, Input
from autoselect.formula.terms import primitive_of, sites
from autoselect.formula.tree import Node
from autoselect.region import derivatives, lowering, references
from autoselect.region.differentiable import Gradients
from autoselect.region.dry_run import OutputSpec
from autoselect.region.region import Region

Item = TypeVar("Item")

_SUMMED_FOR: dict[Access, Extent] = {"row": "row sums", "column": "column sums", "scalar": "sum"}
# With fewer, there would be too few pieces for the threads, and little memory to save.
_LEAST_ROWS_TO_SUM = 64


@dataclass(frozen=True)
class Backward:
    """The gradients' inputs: the `kept` operands, the result if it is read, and its gradient."""

    wanted: Sequence[int]
    kept: list[int]
    reads_result: bool
    formulas: list[Node]
    #: The result's, and each gradient's.
    extent: Extent
    extents: tuple[Extent, ...]

    @property
    def dtypes(self) -> list[torch.dtype]:
        return [getattr(torch, formula.dtype) for formula in self.formulas]

    def arguments(self, operands: Sequence[Item], result: Item, grad: Item) -> list[Item]:
        return [*(operands[k] for k in self.kept), *([result] if self.reads_result else []), grad]

    def inputs(self, operands: Sequence[Input], dtype: str) -> tuple[Input, ...]:
        result = Input(_gradient_dtype(dtype, self.extent), READ_AS[self.extent])
        return tuple(self.arguments(operands, result, result))

    def layout(self, forward: Layout) -> Layout:
        positions: list[int | Extent] = [*range(len(forward.accesses))]
        return forward.reading(self.arguments(positions, self.extent, self.extent))

    def of_each_term(self, grad: torch.Tensor, layout: Layout) -> torch.Tensor:
        """The result's gradient as the kernel reads it. A mean's may be too small for 16 bits."""
        if self.extent in TOTALS:
            return grad.float() / layout.elements if self.extent == "mean" else grad.float()
        return grad


def _gradient_dtype(dtype: str, extent: Extent) -> str:
    return "float32" if extent in TOTALS else dtype


def _with_softmax(node: Node) -> Node:
    """The exponential of a log_softmax, which would compute all its exponentials twice."""
    inner = node.args[0] if primitive_of(node) == "exp" else node
    is_twice = inner is not node and inner.op == "site" and inner.value is row_ops.log_softmax
    return tree.node("site", node.dtype, inner.args, row_ops.softmax) if is_twice else node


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
    root, count, extent = (
        derivatives.step_by_step(region.differentiated),
        len(inputs),
        region.extent,
    )
    arguments = [tree.argument(k, dtype) for k, (dtype, _) in enumerate(inputs)]
    result = tree.argument(count, root.dtype)
    grad = tree.argument(count + 1, _gradient_dtype(root.dtype, extent))
    wide = derivatives.gradients(root, grad, [arguments[k] for k in wanted], extent == "row values")
    # The gradient of a broadcast operand has yet to be summed, and its terms may not fit 16 bits.
    formulas = [
        tree.convert(formula, "float32" if k in broadcast else inputs[k].dtype)
        for k, formula in zip(wanted, wide, strict=True)
    ]
    kept = _read_by(formulas, count)
    # An operand that the original does not save would have to be copied.
    reads_result = spec.saves_result and not spec.saved.issuperset(kept) and extent not in TOTALS
    if reads_result:
        formulas = [tree.replaced(f, {root: result}) for f in formulas]
        kept = _read_by(formulas, count)
    order = [*kept, *([count] if reads_result else []), count + 1]
    renumbered = [
        tree.argument(order.index(k), argument.dtype) if k in order else argument
        for k, argument in enumerate([*arguments, result, grad])
    ]
    formulas = [tree.substitute(tree.transform(f, _with_softmax), renumbered) for f in formulas]
    extents = tuple(_SUMMED_FOR.get(inputs[k].access, "elements") for k in wanted)
    return Backward(wanted, kept, reads_result, formulas, extent, extents)


def _with_strides(operand: Any, strides: tuple[int, ...]) -> Any:
    """A gradient may be expanded, and a saved tensor may have been copied or offloaded."""
    if not isinstance(operand, torch.Tensor) or operand.stride() == strides:
        return operand
    steps = zip(operand.shape, operand.stride(), strides, strict=True)
    if all(size == 1 or own == wanted for size, own, wanted in steps):
        return operand
    restored = operand.new_empty_strided(operand.shape, strides)
    distinct = tuple(slice(None if step else 1) for step in strides)
    restored[distinct].copy_(operand[distinct])
    return restored


def _form(operand: Any) -> object:
    return torch.is_tensor(operand) and (operand.shape, operand.dtype, operand.device)


def _by_torch(backward: Backward, given: Sequence[Any], layout: Layout) -> list[torch.Tensor]:
    """The same formulas as torch calls, which autograd and vmap can follow."""
    *operands, result, grad = given
    whole = [*operands, *(x.expand(layout.shape) for x in (result, grad))]
    lowered = [lowering.lower(formula, None, grad.device) for formula in backward.formulas]
    # As in eager, each hangs on the result even if no value depends on that, as relu's does not.
    never = grad.new_zeros((), dtype=torch.bool)
    return [torch.where(never, whole[-2], evaluate(formula, whole)) for formula in lowered]


def _summing(backward: Backward, layout: Layout, operands: Sequence[Any]) -> Layout:
    """With the terms kept, for autograd to add, where a kernel should not add them."""
    for k, extent in zip(backward.wanted, backward.extents, strict=True):
        sizes = zip(operands[k].shape[::-1], layout.shape_of(extent)[::-1], strict=False)
        is_expanded = any(own > summed for own, summed in sizes)
        is_of_few = extent in ("row sums", "column sums") and layout.rows < _LEAST_ROWS_TO_SUM
        if is_expanded or is_of_few:
            return layout.with_terms
    return layout


def by_kernel(
    backward: Backward,
    kernel: Kernel,
    settings: LaunchSettings,
    layout: Layout,
    operands: Sequence[Any],
    can_read: Callable[[torch.Tensor], bool],
) -> Gradients:
    summing, count = _summing(backward, layout, operands), len(operands)
    launch = kernel.bind(backward.layout(summing), settings)
    outputs = [
        summing.form(dtype, extent)
        for dtype, extent in zip(backward.dtypes, backward.extents, strict=True)
    ]
    shape, of_result = layout.shape_of(backward.extent), layout.strides_of(backward.extent)
    own_strides: list[Any] = [getattr(operand, "stride", tuple)() for operand in operands]
    strides: list[tuple[int, ...]] = backward.arguments(own_strides, of_result, of_result)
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

    def aligned(x: torch.Tensor) -> torch.Tensor:
        return x if x.shape == shape else x.reshape(shape)

    def gradients(grad: torch.Tensor, saved: list[Any], result: Any) -> list[Any] | None:
        with without_function_modes():  # As torch's own derivatives are.
            result = aligned(result) if backward.reads_result else None
            given = backward.arguments(saved, result, aligned(backward.of_each_term(grad, layout)))
        if suits_kernels(given):
            given = list(map(_with_strides, given, strides))
            found = [torch.empty_strided(*f, dtype=d, device=grad.device) for *f, d in outputs]
            launch(*found, *given)
        elif backward.reads_result and any(x is None for x in saved):  # The original cannot run.
            with without_function_modes():
                found = _by_torch(backward, given, layout)
        else:
            return None
        by_position = dict(zip(backward.wanted, found, strict=True))
        return [by_position.get(k) for k in range(count)]

    return gradients
