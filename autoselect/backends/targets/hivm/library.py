"""The routines that HIVM calls: transfers, and vector instructions at their ideal precision."""

import functools
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from autoselect.backends.targets.hivm.memory import Memref
from autoselect.core.errors import UnsupportedError

Routine = Callable[..., None]


def _maximum(a: Tensor, b: Tensor) -> Tensor:
    """IEEE's, in which +0 is above -0. Which zero torch gives varies with the processor."""
    return torch.where((a == 0) & (b == 0), a + b, torch.maximum(a, b))


def _minimum(a: Tensor, b: Tensor) -> Tensor:
    return torch.where((a == 0) & (b == 0), -(-a - b), torch.minimum(a, b))


_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
# By name: how many operands come before the destination, and what is computed.
_INSTRUCTIONS: dict[str, tuple[int, Callable[..., Tensor]]] = {
    "abs": (1, torch.abs),
    "not": (1, torch.bitwise_not),
    "relu": (1, torch.relu),
    "exp": (1, lambda x: x.double().exp()),
    "ln": (1, lambda x: x.double().log()),
    "sqrt": (1, lambda x: x.double().sqrt()),
    "add": (2, torch.add),
    "sub": (2, torch.sub),
    "mul": (2, torch.mul),
    "div": (2, torch.div),
    "max": (2, _maximum),
    "min": (2, _minimum),
    "and": (2, torch.bitwise_and),
    "or": (2, torch.bitwise_or),
    "xor": (2, torch.bitwise_xor),
    "shl": (2, torch.bitwise_left_shift),
    "shr": (2, torch.bitwise_right_shift),
    "sel": (3, torch.where),
    **{f"cmp_{name}": (2, getattr(torch, name)) for name in _COMPARISONS},
}
_REDUCTIONS: dict[str, tuple[Callable[..., Tensor], Callable[..., Tensor]]] = {
    "sum": (torch.sum, torch.add),
    "max": (torch.amax, torch.maximum),
    "min": (torch.amin, torch.minimum),
}
# In the order of HIVM's RoundMode.
_TO_WHOLE: tuple[Callable[[Tensor], Tensor], ...] = (
    torch.round,
    lambda x: (x.abs() + 0.5).floor().copysign(x),
    torch.floor,
    torch.ceil,
    torch.trunc,
)
_TIES_TO_EVEN, _TIES_AWAY = 0, 1


def _values(operand: Any) -> Tensor:
    return operand.read() if isinstance(operand, Memref) else torch.as_tensor(operand, device="cpu")


def _instruction(count: int, compute: Callable[..., Tensor], *arguments: Any) -> None:
    arguments[count].write(compute(*map(_values, arguments[:count])))


def _transfer(source: Memref, target: Memref, *options: Any) -> None:
    if options[-1]:
        raise UnsupportedError("the compiled program pads on the left, or stores atomically")
    target.write(source.read())


def _spread(source: Any, target: Memref, *scratch: Any) -> None:
    target.write(_values(source).clone())  # The two may share memory.


def _count_up(target: Memref, first: int, *steps: int) -> None:
    axes = [torch.arange(n, device="cpu") * k for n, k in zip(target.sizes, steps, strict=True)]
    target.write(first + torch.stack(torch.meshgrid(*axes, indexing="ij")).sum(0))


def _cast(source: Memref, target: Memref, *options: Any) -> None:
    values, mode = source.read().double(), options[-1]
    is_float = source.dtype.is_floating_point
    if is_float and (source.dtype == target.dtype or not target.dtype.is_floating_point):
        values = _TO_WHOLE[mode](values)
        if not target.dtype.is_floating_point:
            limits = torch.iinfo(target.dtype)
            values = values.nan_to_num(0).clamp(limits.min, limits.max)
    elif is_float and target.dtype.itemsize < source.dtype.itemsize and mode != _TIES_TO_EVEN:
        if mode != _TIES_AWAY:
            raise UnsupportedError(f"the compiled program narrows with rounding mode {mode}")
        # An odd last bit moves a tie outwards, and is too small to move anything else.
        bits = source.read().view(torch.int32)
        values = torch.where(values.isfinite(), (bits | 1).view(torch.float32), values)
    target.write(values)


def _reduce(
    name: str, axis: int, source: Memref, target: Memref, scratch: Memref, first: Any
) -> None:
    along, combine = _REDUCTIONS[name]
    target.write(combine(along(source.read(), axis).reshape(target.sizes), _values(first)))


@functools.cache
def routine(name: str) -> Routine:
    """Names end in a rank and a type, and `vadds_vs` is `vadd` of a vector and a scalar."""
    if name.startswith(("load_gm_to_ubuf", "store_ubuf_to_gm")):
        return _transfer
    if name.startswith(("broadcast_", "copy_ubuf_to_ubuf")):
        return _spread
    if name.startswith("arange_"):
        return _count_up
    if name.startswith("vcast_"):
        return _cast
    if reduction := re.match(r"(?:enablevcg?_)?reduce_(sum|max|min)_(a?r|ra)_", name):
        return functools.partial(_reduce, reduction[1], 0 if reduction[2] == "ra" else -1)
    if vector := re.match(r"v([a-z_]+?)(?:_[sv]{2})?_\dd_", name):
        stem = vector[1].replace("cmps", "cmp")
        if known := _INSTRUCTIONS.get(stem) or _INSTRUCTIONS.get(stem.removesuffix("s")):
            return functools.partial(_instruction, *known)
    raise UnsupportedError(f"the compiled program calls {name}")
