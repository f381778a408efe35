"""Copies of a launch's tensors for trials to write into, with aliasing and strides kept."""

from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from autoselect.core.errors import UnsupportedError
from autoselect.core.tolerance import Tolerance
from autoselect.core.triton_internals import is_jit
from autoselect.kernel.ranges import Range
from autoselect.precision.agreement import judge_written
from autoselect.precision.verdict import Verdict, worst_of

MAX_BYTES = 2**33
# The working copy, the original's results, and masks for comparing them.
_COPIES = 3
_SPREAD_RUNS = 3
_CHUNK = 2**24
# Padding may be this many bytes, and a multiple of the tensors' own.
_PADDING_BYTES, _PADDING_TIMES = 2**28, 4
_ALIGNMENT = 512
_REACHES = "it reaches memory outside {}, which a trial must not touch"


def _is_plain_value(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_plain_value, value))
    if type(value).__name__ == "tensor":  # How a scalar is given to the interpreter.
        return not value.dtype.is_ptr()  # type: ignore[attr-defined]
    is_tritons = type(value).__name__ in ("constexpr", "dtype") or is_jit(value)
    return value is None or is_tritons or isinstance(value, int | float | str | np.generic)


def storage_of(tensor: torch.Tensor) -> tuple[int, int]:
    """Its address and its size."""
    storage = tensor.untyped_storage()
    return storage.data_ptr(), storage.nbytes()


def _padding(name: str, tensor: torch.Tensor, accesses: Sequence[Range]) -> tuple[float, float]:
    """How many bytes these may reach before the storage, and after it."""
    before = after = 0.0
    size, itemsize = storage_of(tensor)[1], tensor.element_size()
    first = int(tensor.storage_offset())
    for access in accesses:
        start = (first + access.low) * itemsize
        end = (first + access.high + 1) * itemsize
        if end <= 0 or start >= size:
            raise UnsupportedError(_REACHES.format(name))
        before, after = max(before, -start), max(after, end - size)
    return before, after


def whole_storage(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """All of its storage: a kernel may address more than the view that it is given."""
    storage = tensor.untyped_storage()
    count = storage.nbytes() // dtype.itemsize
    return torch.empty(0, dtype=dtype, device=tensor.device).set_(storage, 0, (count,), (1,))


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    integers = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    return tensor.view(integers.get(tensor.element_size(), torch.int64))


class _Buffer:
    def __init__(self, name: str, tensor: torch.Tensor, before: int, after: int) -> None:
        """The working copy has that many bytes of zeros around it."""
        self.name, self._start = name, before + -before % _ALIGNMENT
        dtype = (
            tensor.dtype if tensor.dtype.itemsize > 1 and not tensor.is_complex() else torch.uint8
        )
        self.pristine = whole_storage(tensor.detach(), dtype)
        content = whole_storage(tensor.detach(), torch.uint8)
        end = self._start + len(content)
        padded = content.new_zeros(end + after)
        padded[self._start : end] = content
        self.padding = padded[: self._start], padded[end:]
        self.working = whole_storage(padded, dtype)[self._start // dtype.itemsize :][
            : len(self.pristine)
        ]
        self.expected, self.spread = self.pristine, 0.0

    def view_like(self, tensor: torch.Tensor) -> torch.Tensor:
        view = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        offset = self._start // tensor.element_size() + tensor.storage_offset()
        return view.set_(self.working.untyped_storage(), offset, tensor.shape, tensor.stride())

    def holds(self, values: torch.Tensor) -> bool:
        return torch.equal(_bits(self.working), _bits(values))

    def written_parts(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """(got, expected) where either run wrote. The rest may be uninitialised."""
        parts = []
        chunks = (x.split(_CHUNK) for x in (self.pristine, self.working, self.expected))
        for before, got, expected in zip(*chunks, strict=True):
            where = (_bits(got) != _bits(before)) | (_bits(expected) != _bits(before))
            parts.append((got[where].cpu(), expected[where].cpu()))
        return parts

    def judge(self, tolerance: str | Tolerance) -> Verdict:
        if self.holds(self.expected):
            return Verdict(0.0)
        return judge_written(self.name, self.written_parts(), tolerance, self.spread)


class Sandbox:
    """Raises UnsupportedError where a trial could reach the user's own memory."""

    def __init__(
        self,
        arguments: Mapping[str, Any],
        free_bytes: int,
        find_reach: Callable[[], Mapping[str, Sequence[Range]]],
    ) -> None:
        """`find_reach` gives the offsets that the kernel may use from each tensor."""
        tensors = {name: x for name, x in arguments.items() if isinstance(x, torch.Tensor)}
        for name in arguments.keys() - tensors.keys():
            if not _is_plain_value(arguments[name]):
                raise UnsupportedError(
                    f"{name} is a {type(arguments[name]).__name__}, which cannot be copied"
                )
        extents = {name: storage_of(x) for name, x in tensors.items()}
        distinct = sorted({extent for extent in extents.values() if extent[1]})
        if any(start + size > after for (start, size), (after, _) in pairwise(distinct)):
            raise UnsupportedError("two arguments overlap without sharing a storage")
        if len({x.device for x in tensors.values()}) > 1:
            raise UnsupportedError("its tensors are on more than one device")
        total = sum(size for _, size in distinct)
        if total > MAX_BYTES or _COPIES * total > free_bytes:
            raise UnsupportedError(f"copies of its tensors ({total / 2**20:.0f} MiB) do not fit")
        room = min(_PADDING_BYTES + _PADDING_TIMES * total, free_bytes - _COPIES * total)
        pads = dict.fromkeys(extents.values(), (0.0, 0.0))
        for name, accesses in find_reach().items():
            before, after = map(max, pads[extents[name]], _padding(name, tensors[name], accesses))
            pads[extents[name]] = before, after
            if sum(map(sum, pads.values())) > room:
                raise UnsupportedError(f"its addresses in {name} could not be bounded for a trial")
        buffers: dict[tuple[int, int], _Buffer] = {}
        self.arguments = dict(arguments)
        for name, tensor in tensors.items():
            if extents[name][1]:
                if extents[name] not in buffers:
                    buffers[extents[name]] = _Buffer(name, tensor, *map(int, pads[extents[name]]))
                self.arguments[name] = buffers[extents[name]].view_like(tensor)
        self._buffers = list(buffers.values())
        self._reset_each_call: list[_Buffer] = []

    def reset(self, buffers: Sequence[_Buffer] | None = None) -> None:
        for buffer in self._buffers if buffers is None else buffers:
            buffer.working.copy_(buffer.pristine)

    def learn(self, original: Callable[[], object]) -> None:
        """What the original writes, how much that varies, and whether it builds on its last run."""
        self.reset()
        original()
        for buffer in self._buffers:
            if any(part.any() for part in buffer.padding):
                raise UnsupportedError(_REACHES.format(buffer.name))
        written = [buffer for buffer in self._buffers if not buffer.holds(buffer.pristine)]
        for buffer in written:
            buffer.expected = buffer.working.clone()
        for _ in range(_SPREAD_RUNS - 1):
            self.reset(written)
            original()
            for buffer in (buffer for buffer in written if not buffer.holds(buffer.expected)):
                for got, expected in buffer.written_parts():
                    gaps = (got.double() - expected.double()).abs().nan_to_num(0, 0, 0)
                    buffer.spread = max(buffer.spread, float(gaps.max()) if len(gaps) else 0.0)
        # A counter that kept counting could send a later run out of bounds, so it is never tried.
        if all(buffer.working.is_floating_point() for buffer in written):
            original()
            written = [buffer for buffer in written if not buffer.holds(buffer.expected)]
        self._reset_each_call = written

    def judge(self, launch: Callable[[], object], tolerance: str | Tolerance) -> Verdict:
        self.reset()
        launch()
        return worst_of([Verdict(0.0), *(buffer.judge(tolerance) for buffer in self._buffers)])

    def runner(self, launch: Callable[[], object]) -> Callable[[], object]:
        def run() -> None:
            self.reset(self._reset_each_call)
            launch()

        return run
