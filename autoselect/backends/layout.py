"""Sees broadcast, strided operands as rows of columns, which is all that kernels handle."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from autoselect.formula.program import READ_AS, SUMS, Access, Extent

Argument = torch.Tensor | int | float
# A tensor's shape, strides and dtype.
Form = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]


class Level(NamedTuple):
    """One dimension of the rows, with each operand's stride along it."""

    size: int
    strides: tuple[int, ...]


@dataclass(frozen=True)
class Layout:
    """The output is dense, with these `strides`.

    Most operands' rows are evenly spaced, `row_strides` apart. Where they are not, that holds
    within a matrix, and `stacks` are the levels of matrices above it, the innermost first.
    """

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    rows: int
    columns: int
    accesses: tuple[Access, ...]
    row_strides: tuple[int, ...]
    reduces: bool = False
    stacks: tuple[Level, ...] = ()
    #: Whether a kernel stores each term of a sum instead of adding them up, as for the gate.
    keeps_terms: bool = False

    @property
    def levels(self) -> tuple[Level, ...]:
        in_a_matrix = self.rows // math.prod(level.size for level in self.stacks)
        return (Level(in_a_matrix, self.row_strides), *self.stacks)

    @property
    def elements(self) -> int:
        return self.rows * self.columns

    @property
    def is_flat(self) -> bool:
        return self.rows == 1 and not self.reduces

    @property
    def with_terms(self) -> "Layout":
        return replace(self, keeps_terms=True)

    def stored(self, extent: Extent) -> Extent:
        return "elements" if self.keeps_terms and extent in SUMS else extent

    def shape_of(self, extent: Extent) -> tuple[int, ...]:
        """An output's, with 1 for each dimension that it lacks."""
        access = READ_AS[self.stored(extent)]
        return tuple(
            size if access in ("full", "row" if step >= self.columns else "column") else 1
            for size, step in zip(self.shape, self.strides, strict=True)
        )

    def strides_of(self, extent: Extent) -> tuple[int, ...]:
        is_by_row = READ_AS[self.stored(extent)] == "row"
        return tuple(max(s // self.columns, 1) for s in self.strides) if is_by_row else self.strides

    def form(self, dtype: torch.dtype, extent: Extent) -> Form:
        """An output's, for results or terms of this dtype."""
        stored = torch.float32 if self.stored(extent) in SUMS else dtype
        return self.shape_of(extent), self.strides_of(extent), stored

    def empty(
        self, dtype: torch.dtype, device: torch.device, extent: Extent = "elements"
    ) -> torch.Tensor:
        shape, strides, dtype = self.form(dtype, extent)
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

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

    def row_starts(self, position: int, rows: torch.Tensor) -> torch.Tensor:
        """Where these rows begin in an operand."""
        starts = torch.zeros_like(rows)
        for size, strides in self.levels:
            starts, rows = starts + rows % size * strides[position], rows // size
        return starts

    def reading(self, sources: Sequence[int | Extent]) -> "Layout":
        """For some of the operands, by position, and for outputs, by extent."""
        accesses = tuple(self.accesses[k] if isinstance(k, int) else READ_AS[k] for k in sources)
        levels, below = [], 1
        for size, strides in self.levels:
            dense = {"full": below * self.columns, "row": below}
            own = (strides[k] if isinstance(k, int) else dense.get(READ_AS[k], 0) for k in sources)
            levels.append(Level(size, tuple(own)))
            below *= size
        return replace(
            self, accesses=accesses, row_strides=levels[0].strides, stacks=tuple(levels[1:])
        )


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


def _memory_order(
    shape: Sequence[int], strides: Sequence[list[int]], like: Sequence[int] | None
) -> list[int] | None:
    """Dimensions longer than 1, outermost first. None if all the operands repeat along one."""
    dims = [dim for dim, size in enumerate(shape) if size > 1]
    if not all(any(steps[dim] for steps in strides) for dim in dims):
        return None
    leader = next((steps for steps in strides if all(steps[dim] for dim in dims)), None)
    return sorted(dims, key=(like or leader or row_major_strides(shape)).__getitem__, reverse=True)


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


def analyse(
    operands: Sequence[Argument], reduces: bool = False, like: Sequence[int] | None = None
) -> Layout | None:
    """None where a kernel does not apply: no elements, or steps within a row.

    The dimensions are ordered as the strides `like` are, or else as the first whole operand's.
    """
    tensors = [operand for operand in operands if isinstance(operand, torch.Tensor)]
    shape = _broadcast_shape(tensors)
    if shape is None or 0 in shape:
        return None
    strides = [_broadcast_strides(operand, len(shape)) for operand in operands]
    order = _memory_order(shape, strides, like)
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
    levels = [
        Level(math.prod(shape[dim] for dim in group), tuple(steps[group[0]] for steps in strides))
        for group in groups
    ]
    columns, *outer = levels or [Level(1, (1,) * len(operands))]
    accesses: list[Access] = []
    for k, operand in enumerate(operands):
        differs_by_row = any(level.strides[k] for level in outer)
        if not isinstance(operand, torch.Tensor):
            accesses.append("number")
        elif columns.strides[k] == 1:
            accesses.append("full" if differs_by_row or not outer else "column")
        elif columns.strides[k] == 0:
            accesses.append("row" if differs_by_row else "scalar")
        else:
            return None
    return Layout(
        shape,
        _dense_strides(shape, order),
        rows=math.prod(level.size for level in outer),
        columns=columns.size,
        accesses=tuple(accesses),
        row_strides=outer[0].strides if outer else (0,) * len(operands),
        reduces=reduces,
        stacks=tuple(outer[1:]),
    )


def layout_of(operands: Sequence[Argument], reduces: bool = False) -> Layout:
    """For operands that we made ourselves, which always have one."""
    layout = analyse(operands, reduces)
    assert layout is not None
    return layout
