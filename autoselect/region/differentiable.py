"""A kernel in the autograd graph, saving what the original would save."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from autoselect.core.autograd import autocast_dtype
from autoselect.core.calls import Function
from autoselect.core.torch_internals import may_be_checkpointed
from autoselect.region.dry_run import OutputSpec
from autoselect.region.region import Region

# Called with the incoming gradient, the operands and the result, of which the unsaved are None.
# It gives one gradient for each operand, or None to leave them to the original.
Gradients = Callable[[Tensor, list[Any], Tensor | None], Sequence[Tensor | None] | None]

# A checkpoint hands back recomputed tensors by position, and compares only shapes and dtypes.
# Saved first, this one makes it raise if a kernel ran in one pass and the original in the other.
_KERNEL_MARK = torch.empty((0, 7919), dtype=torch.uint8, device="cpu")


class Differentiable:
    """`reads` are the operands that `gradients` needs.

    The caller may overwrite whatever the original does not save, so such an operand is copied,
    unless it is `private`.
    Whatever the original does save is saved here too, so that overwriting it raises as it did.
    """

    def __init__(
        self,
        forward: Function,
        gradients: Gradients,
        reads: Collection[int],
        original: Function,
        spec: OutputSpec,
        operands: Sequence[Any],
        name: str,
        private: Collection[int] = (),
    ) -> None:
        self._apply = _autograd_function(name)
        self.forward, self._gradients, self._original = forward, gradients, original
        tensors = {k: x for k, x in enumerate(operands) if isinstance(x, Tensor)}
        self.saved = [k for k in tensors if k in reads or k in spec.saved]
        self.saves_result = spec.saves_result
        self._copied = [k for k in self.saved if k not in spec.saved and k not in private]
        self._wanted = [k for k, x in tensors.items() if x.requires_grad]
        self._forms = {k: (x.shape, x.dtype) for k, x in tensors.items()}
        self._autocast = autocast_dtype(next(iter(tensors.values())).device.type)

    def __call__(self, *operands: Any) -> Tensor:
        held = list(operands)
        for k in self._copied:
            held[k] = held[k].clone()
        return self._apply(self, operands, *held)

    def backward(self, grad: Tensor, numbers: list[Any], saved: Sequence[Tensor]) -> Sequence[Any]:
        operands = list(numbers)
        for k, tensor in zip(self.saved, saved, strict=False):
            operands[k] = tensor
        found = self._gradients(grad, operands, saved[-1] if self.saves_result else None)
        return self._through_original(grad, operands) if found is None else found

    def _through_original(self, grad: Tensor, operands: list[Any]) -> list[Tensor | None]:
        keeps_graph = torch.is_grad_enabled()
        autocast = torch.autocast(grad.device.type, self._autocast, self._autocast is not None)
        with torch.enable_grad(), autocast:
            for k, (shape, dtype) in self._forms.items():
                if operands[k] is None:  # No gradient depends on its values.
                    one = torch.ones((), dtype=dtype, device=grad.device)
                    operands[k] = one.requires_grad_(k in self._wanted).expand(shape)
                elif k in self._wanted and not operands[k].requires_grad:  # Frozen since.
                    operands[k] = operands[k].detach().requires_grad_()
                else:  # A view, or the gradient would go on through operands made from this one.
                    operands[k] = operands[k].view_as(operands[k])
            result = self._original(*operands)
        inputs = [operands[k] for k in self._wanted]
        found = torch.autograd.grad(
            result, inputs, grad, create_graph=keeps_graph, allow_unused=True
        )
        by_position = dict(zip(self._wanted, found, strict=True))
        return [by_position.get(k) for k in range(len(operands))]


class WithGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Differentiable, operands: tuple[Any, ...], *held: Any) -> Tensor:
        result = call.forward(*operands)
        ctx.call, ctx.numbers = call, [None if isinstance(x, Tensor) else x for x in held]
        saved = [held[k] for k in call.saved]
        mark = _KERNEL_MARK if may_be_checkpointed() else None
        ctx.save_for_backward(mark, *saved, *([result] if call.saves_result else []))
        ctx.set_materialize_grads(False)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * (2 + len(ctx.numbers))
        # Autograd sums each gradient down to a broadcast operand's shape, and then narrows it.
        return (None, None, *ctx.call.backward(grad, ctx.numbers, ctx.saved_tensors[1:]))


@functools.cache
def _autograd_function(name: str) -> Callable[..., Tensor]:
    """A profile and a `grad_fn` show the name of its class."""
    kind: Any = type(name, (WithGradient,), {})
    return kind.apply  # type: ignore[no-any-return]


def _own_share(grad: Tensor | None) -> Tensor | None:
    """Where the original gives the gradient, the function's backward pass still runs, on zeros."""
    if grad is None:
        return None
    return torch.zeros_like(grad) if torch.is_grad_enabled() else grad.contiguous()


def _watched(operand: Any) -> Any:
    if not (torch.is_tensor(operand) and operand.requires_grad):
        return operand
    (view := operand.view_as(operand)).register_hook(_own_share)
    return view


def with_second_derivative(
    run: Function, region: Region, spec: OutputSpec, operands: Sequence[Any]
) -> Function:
    """For a function with its own gradient. One that is differentiated again is the original's."""
    tensors = [k for k, x in enumerate(operands) if isinstance(x, Tensor)]
    copied = [k for k in tensors if k not in spec.saved and k not in region.private]

    def to_its_result(grad: Tensor, given: list[Any], _: object) -> list[Tensor | None] | None:
        # A backward kernel often takes it for granted that the gradient is dense.
        return None if torch.is_grad_enabled() else [*[None] * len(given[1:]), grad.contiguous()]

    passed_on = Differentiable(
        lambda *given: given[-1].detach(),
        to_its_result,
        tensors,
        lambda *given: region.original(*given[:-1]),
        spec,
        (*operands, operands[tensors[0]].detach()),
        region.label,
        private=tensors,
    )

    def differentiable(*given: Any) -> Tensor:
        held = [x.clone() if k in copied else x for k, x in enumerate(given)]
        return passed_on(*held, run(*map(_watched, held)))

    return differentiable
