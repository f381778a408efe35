"""Memory as a compiled kernel sees it: typed, strided views of bytes, which may not leave them."""

import functools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from autoselect.core.errors import UnsupportedError

DTYPES = {
    "f32": torch.float32,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "i64": torch.int64,
    "i32": torch.int32,
    "i16": torch.int16,
    "i8": torch.int8,
    "i1": torch.bool,
}
_BIT_VALUES = torch.tensor([1 << bit for bit in range(8)], dtype=torch.uint8, device="cpu")


class OutOfBoundsError(Exception):
    """On a device this would read or overwrite someone else's memory."""


@functools.cache
def memref_types(types: str) -> list[tuple[tuple[int | None, ...], torch.dtype]]:
    """The sizes and dtype of each memref that is named. A size is None if it is dynamic."""
    found = []
    for sizes, element in re.findall(r"memref<((?:[\d?]+x)*)(\w+)", types):
        if element not in DTYPES:
            raise UnsupportedError(f"the compiled program holds values of type {element}")
        shape = tuple(None if size == "?" else int(size) for size in sizes.split("x")[:-1])
        found.append((shape, DTYPES[element]))
    return found


class Memory:
    def __init__(self, name: str, storage: torch.UntypedStorage, start: int = 0) -> None:
        """It begins `start` bytes into the storage, and ends where that does."""
        self.name, self.start, self._storage = name, start, storage
        self._as: dict[torch.dtype, Tensor] = {}

    def elements(self, dtype: torch.dtype) -> Tensor:
        if dtype not in self._as:
            self._as[dtype] = torch.empty(0, dtype=dtype, device="cpu").set_(self._storage)
        return self._as[dtype]


@dataclass(frozen=True)
class Memref:
    """`address` counts bytes. `offset` and `strides` count elements, which for bool are bits."""

    memory: Memory
    address: int
    dtype: torch.dtype
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @property
    def _span(self) -> int:
        return 1 + sum((n - 1) * step for n, step in zip(self.sizes, self.strides, strict=True))

    def _part(self, dtype: torch.dtype, first: int, count: int) -> Tensor:
        whole = self.memory.elements(dtype)
        if first * dtype.itemsize < self.memory.start or first + count > len(whole):
            raise OutOfBoundsError(f"it reaches outside {self.memory.name}")
        return whole[first : first + count]

    def _packed(self) -> Tensor:
        return self._part(torch.uint8, self.address, -(-(self.offset + self._span) // 8))

    def _unpacked(self) -> Tensor:
        return self._packed()[:, None] & _BIT_VALUES != 0

    def read(self) -> Tensor:
        if 0 in self.sizes:
            return torch.empty(self.sizes, dtype=self.dtype, device="cpu")
        if self.dtype == torch.bool:
            return self._unpacked().as_strided(self.sizes, self.strides, self.offset)
        first = self.address // self.dtype.itemsize + self.offset
        return self._part(self.dtype, first, self._span).as_strided(self.sizes, self.strides)

    def write(self, values: Tensor) -> None:
        if self.dtype != torch.bool:
            self.read().copy_(values)
            return
        bits = self._unpacked()
        bits.as_strided(self.sizes, self.strides, self.offset).copy_(values)
        self._packed().copy_((bits * _BIT_VALUES).sum(1))

    def window(self, starts: Sequence[int], sizes: Sequence[int], steps: Sequence[int]) -> "Memref":
        offset = self.offset + sum(k * step for k, step in zip(starts, self.strides, strict=True))
        strides = tuple(a * b for a, b in zip(steps, self.strides, strict=True))
        return replace(self, offset=offset, sizes=tuple(sizes), strides=strides)

    def element(self, index: Sequence[int]) -> "Memref":
        return replace(self.window(index, index, index), sizes=(), strides=())

    def without_ones(self, sizes: Sequence[int | None]) -> "Memref":
        """With dimensions of one dropped until the rest fit `sizes`, the innermost first."""
        kept = list(zip(self.sizes, self.strides, strict=True))
        while len(kept) > len(sizes):
            pairs = enumerate(zip(kept, sizes, strict=False))
            misfits = (k for k, ((have, _), want) in pairs if have == 1 and want not in (None, 1))
            del kept[next(misfits, max(k for k, (have, _) in enumerate(kept) if have == 1))]
        return replace(self, sizes=tuple(n for n, _ in kept), strides=tuple(s for _, s in kept))

    def merged(self, groups: Sequence[Sequence[int]]) -> "Memref":
        sizes = tuple(math.prod(self.sizes[dim] for dim in group) for group in groups)
        moving = (max(group, key=lambda dim: (self.sizes[dim] != 1, dim)) for group in groups)
        return replace(self, sizes=sizes, strides=tuple(self.strides[dim] for dim in moving))

    def split(self, groups: Sequence[Sequence[int]], sizes: Sequence[int]) -> "Memref":
        strides = [
            step * math.prod(sizes[inner] for inner in group if inner > dim)
            for group, step in zip(groups, self.strides, strict=True)
            for dim in group
        ]
        return replace(self, sizes=tuple(sizes), strides=tuple(strides) or (1,) * len(sizes))
