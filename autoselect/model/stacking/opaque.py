"""A region as one op, which a compiler calls and cannot look into.

The op holds only a token. Its kernel is looked up when it runs, so compiled code that comes from
a cache never holds a kernel, and can only reach what this process has registered.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import resources
from typing import Any

import torch
from torch import Tensor

from autoselect.core import torch_internals
from autoselect.core.autograd import own_autograd
from autoselect.core.calls import as_results
from autoselect.core.digest import digest
from autoselect.runtime import call_counts


@dataclass(frozen=True)
class Form:
    """All that a compiler learns of a region. Tensors are named by their positions."""

    #: Which of the region's operands are tensors. The others are numbers.
    is_tensor: tuple[bool, ...]
    #: The tensor whose shape the results have. They are row-major.
    shaped_like: int
    dtypes: tuple[torch.dtype, ...]
    #: The tensors that need a gradient.
    wanted: tuple[int, ...]

    def split(self, operands: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        pairs = list(zip(operands, self.is_tensor, strict=True))
        return [x for x, is_one in pairs if is_one], [x for x, is_one in pairs if not is_one]


@dataclass(frozen=True)
class _Registered:
    form: Form
    function: Callable[..., Any]

    def __call__(self, tensors: list[Tensor], numbers: list[float]) -> tuple[Tensor, ...]:
        operands = tensors
        if numbers:
            sources: dict[bool, Any] = {True: iter(tensors), False: iter(numbers)}
            operands = [next(sources[is_tensor]) for is_tensor in self.form.is_tensor]
        if not torch_internals.is_autocast_on():
            return as_results(self.function(*operands))
        # Only regions that autocast leaves alone get here, and they were raced without it.
        with torch.autocast(tensors[0].device.type, enabled=False):
            return as_results(self.function(*operands))

    def leaves(self, tensors: list[Tensor]) -> list[Tensor]:
        return [x.detach().requires_grad_(k in self.form.wanted) for k, x in enumerate(tensors)]


# Never emptied: a backward pass may outlive the graph that it came from.
_regions: dict[str, _Registered] = {}


@functools.cache
def _own_digest() -> str:
    """A cached graph has this file's shapes and backward pass traced into it."""
    return digest(resources.files(__package__).joinpath("opaque.py").read_text(encoding="utf-8"))


def register(identity: object, form: Form, function: Callable[..., Any]) -> str:
    """`identity` is JSON, and differs between any two regions whose functions differ."""
    token = digest(_own_digest(), identity, repr(form))
    _regions[token] = _Registered(form, function)
    return token


def _infer(token: str, tensors: list[Tensor], numbers: list[float]) -> list[Tensor]:
    return [result.contiguous() for result in _regions[token](tensors, numbers)]


def _forward(token: str, tensors: list[Tensor], numbers: list[float]) -> list[Tensor]:
    region = _regions[token]
    with torch_internals.above_autograd(), own_autograd():
        return [x.detach().contiguous() for x in region(region.leaves(tensors), numbers)]


def _backward(
    token: str, grad: Tensor, tensors: list[Tensor], numbers: list[float]
) -> list[Tensor]:
    """It runs the region again, so that whatever serves this shape, kernel or torch, will do."""
    region = _regions[token]
    with torch_internals.above_autograd(), own_autograd(), call_counts.muted():
        leaves = region.leaves(tensors)
        wanted = [leaves[k] for k in region.form.wanted]
        found = torch.autograd.grad(region(leaves, numbers), wanted, grad, materialize_grads=True)
    # A compiler may overwrite each, and autograd gives both terms of a sum the same tensor.
    seen, gradients = {grad.untyped_storage().data_ptr()}, []
    for x in found:
        is_shared = x.untyped_storage().data_ptr() in seen or x.storage_offset()
        gradients.append(x.clone(memory_format=torch.contiguous_format) if is_shared else x)
        seen.add(x.untyped_storage().data_ptr())
    return [x.contiguous() for x in gradients]


def _fake_results(token: str, tensors: list[Tensor], numbers: list[float]) -> list[Tensor]:
    form = _regions[token].form
    like = tensors[form.shaped_like]
    return [like.new_empty(like.shape, dtype=dtype) for dtype in form.dtypes]


def _fake_gradients(
    token: str, grad: Tensor, tensors: list[Tensor], numbers: list[float]
) -> list[Tensor]:
    return [tensors[k].new_empty(tensors[k].shape) for k in _regions[token].form.wanted]


def _save(ctx: Any, inputs: tuple[str, list[Tensor], list[float]], output: object) -> None:
    ctx.token, tensors, ctx.numbers = inputs
    ctx.save_for_backward(*tensors)


def _differentiate(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
    tensors, wanted = list(ctx.saved_tensors), _regions[ctx.token].form.wanted
    found = dict(zip(wanted, BACKWARD(ctx.token, grads[0], tensors, ctx.numbers), strict=True))
    # torch takes an empty list for a list of tensors, and wants one back.
    return None, [found.get(k) for k in range(len(tensors))], None if ctx.numbers else []


def _refuse_second_derivative(ctx: Any, grads: object) -> None:
    raise RuntimeError("with autoselect's `compiler`, a gradient cannot be differentiated again")


_library = torch.library.Library("autoselect", "FRAGMENT")


def _define(name: str, first: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    _library.define(f"{name}({first}, Tensor[] tensors, Scalar[] numbers) -> Tensor[]")
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"autoselect::{name}", fake, lib=_library)
    return getattr(torch.ops.autoselect, name).default


INFER = _define("region", "str token", _infer, _fake_results)
FORWARD = _define("region_forward", "str token", _forward, _fake_results)
BACKWARD = _define("region_backward", "str token, Tensor grad", _backward, _fake_gradients)
torch.library.register_autograd(FORWARD, _differentiate, setup_context=_save, lib=_library)
torch.library.register_autograd(BACKWARD, _refuse_second_derivative, lib=_library)


def op_for(form: Form) -> Any:
    return FORWARD if form.wanted else INFER
