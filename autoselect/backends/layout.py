"""Sees broadcast, strided operands as [rows, columns], which is all that kernels handle."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch

from autoselect.formula.program import Access

Argument = torch.Tensor | int | float


@dataclass(frozen=True)
class Layout:
    """The output is dense: its dimensions lie in the order that the operands agree on."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    rows: int
    columns: int
    accesses: tuple[Access, ...]
    row_strides: tuple[int, ...]
    reduces: bool = False

    @property
    def elements(self) -> int:
        return self.rows * self.columns

    @property
    def is_flat(self) -> bool:
        return self.rows == 1 and not self.reduces

    def empty(self, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=dtype, device=device)

    def is_ordered_as(self, strides: Sequence[int]) -> bool:
        """The stride of a dimension of one means nothing."""
        steps = zip(self.shape, self.strides, strides, strict=True)
        return all(n == 1 or ours == theirs for n, ours, theirs in steps)

    def is_of(self, tensor: torch.Tensor) -> bool:
        """Whether a tensor could be the output."""
        return tensor.shape == self.shape and self.is_ordered_as(tensor.stride())

    def spanned_by(self, operand: torch.Tensor) -> tuple[bool, bool]:
        """Whether its shape covers the rows and the columns, as an expanded tensor's does."""
        dims = zip(reversed(operand.shape), reversed(self.strides), strict=False)
        steps = [step for size, step in dims if size > 1]
        return any(s >= self.columns for s in steps), any(s < self.columns for s in steps)

    def matrix(self, operand: torch.Tensor, position: int) -> torch.Tensor:
        """A view of an operand as [rows or 1, columns or 1]."""
        access = self.accesses[position]
        rows = self.rows if access in ("full", "row") else 1
        columns = self.columns if access in ("full", "column") else 1
        return operand.as_strided((rows, columns), (self.row_strides[position], 1))


def power_of_two(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


def _broadcast_shape(tensors: Sequence[torch.Tensor]) -> tuple[int, ...] | None:
    shape = [1] * max(tensor.dim() for tensor in tensors)
    for tensor in tensors:
        for dim, size in enumerate(tensor.shape, len(shape) - tensor.dim()):
            if size != 1 and shape[dim] not in (1, size):
                return None
            shape[dim] = shape[dim] if size == 1 else size
    return tuple(shape)


def _broadcast_strides(operand: Argument, rank: int) -> list[int]:
    if not isinstance(operand, torch.Tensor):
        return [0] * rank
    own = [0 if n == 1 else s for n, s in zip(operand.shape, operand.stride(), strict=True)]
    return [0] * (rank - len(own)) + own


def _memory_order(shape: Sequence[int], strides: Sequence[list[int]]) -> list[int] | None:
    """Dimensions longer than 1, outermost first, if every operand agrees on their order."""
    dims = [dim for dim, size in enumerate(shape) if size > 1]
    leader = next((steps for steps in strides if all(steps[dim] for dim in dims)), None)
    if leader is None:
        return None
    dims.sort(key=leader.__getitem__, reverse=True)
    for steps in strides:
        if any(outer <= inner for outer, inner in pairwise(steps[d] for d in dims if steps[d])):
            return None
    return dims


def _dense_strides(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    strides = [0] * len(shape)
    for position, dim in enumerate(order):
        strides[dim] = math.prod(shape[inner] for inner in order[position + 1 :])
    for dim in reversed(range(len(shape))):
        if not strides[dim]:
            strides[dim] = strides[dim + 1] * shape[dim + 1] if dim + 1 < len(shape) else 1
    return tuple(strides)


def row_major_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return _dense_strides(shape, range(len(shape)))


def analyse(operands: Sequence[Argument], reduces: bool = False) -> Layout | None:
    """None where a kernel does not apply: no elements, or more than two levels of stride."""
    tensors = [operand for operand in operands if isinstance(operand, torch.Tensor)]
    shape = _broadcast_shape(tensors)
    if shape is None or 0 in shape:
        return None
    strides = [_broadcast_strides(operand, len(shape)) for operand in operands]
    order = _memory_order(shape, strides)
    if order is None or (reduces and order[-1:] != [len(shape) - 1]):
        return None

    groups: list[list[int]] = []  # Runs of dimensions that merge, innermost first.
    for dim in reversed(order):
        inner = groups[-1][-1] if groups else None
        if (
            inner is not None
            and not (reduces and inner == len(shape) - 1)
            and all(steps[dim] == steps[inner] * shape[inner] for steps in strides)
        ):
            groups[-1].append(dim)
        else:
            groups.append([dim])
    if len(groups) > 2:
        return None

    columns, rows = [*(math.prod(shape[dim] for dim in group) for group in groups), 1, 1][:2]
    accesses: list[Access] = []
    row_strides = []
    for operand, steps in zip(operands, strides, strict=True):
        column_step = steps[groups[0][0]] if groups else 1
        row_step = steps[groups[1][0]] if rows > 1 else 0
        if not isinstance(operand, torch.Tensor):
            accesses.append("number")
        elif column_step == 1:
            accesses.append("full" if row_step or rows == 1 else "column")
        elif column_step == 0:
            accesses.append("row" if row_step else "scalar")
        else:
            return None
        row_strides.append(row_step)
    dense = _dense_strides(shape, order)
    return Layout(shape, dense, rows, columns, tuple(accesses), tuple(row_strides), reduces)
