"""The tensors that tuning works on. None of it touches the caller's data or torch's RNG."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from autoselect.backends.layout import Argument, Layout
from autoselect.formula.program import Extent

SAMPLED_ELEMENTS = 2**16
_NOISE_LENGTH = 65_521  # A prime, so that rows do not repeat each other.
_SCAN_ELEMENTS = 2**22
# NaNs with unusual payloads. A result may hold one by chance, but not both at one place.
_POISONS = {2: (0x7FD5, 0x7FEA), 4: (0x7FD5A5A5, 0x7FEA5A5A)}


def span(tensor: torch.Tensor) -> int:
    """The elements of storage between a tensor's first and its last."""
    reach = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return reach + 1 if tensor.numel() else 0


def overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether the memory from one's first element to its last reaches into the other's."""
    ends = [x.data_ptr() + span(x) * x.element_size() for x in (a, b)]
    return a.data_ptr() < ends[1] and b.data_ptr() < ends[0]


def copy_with_strides(tensor: torch.Tensor) -> torch.Tensor:
    """`clone` would close the gaps of a slice, and spell out a broadcast."""
    memory = tensor.detach().as_strided((span(tensor),), (1,)).clone()
    return memory.as_strided(tensor.shape, tensor.stride()).detach()


def widened(operand: Argument) -> Argument:
    """In float64, on the CPU. Masks and numbers stay what they are."""
    if not isinstance(operand, torch.Tensor):
        return operand
    return operand.cpu().double() if operand.is_floating_point() else operand.cpu()


def part_to_time(operands: Sequence[Argument], layout: Layout, limit: int) -> list[Argument]:
    """Views of the operands, cut along their outermost dimensions to about `limit` elements."""
    shape = list(layout.shape)
    dims = sorted(range(len(shape)), key=layout.strides.__getitem__, reverse=True)
    for dim in (d for d in dims if not (layout.reduces and d == len(shape) - 1)):
        # Two, because a dimension of one would change how a broadcast operand is read.
        least = 2 if math.prod(shape) // shape[dim] <= limit else 1
        shape[dim] = min(shape[dim], max(least, limit * shape[dim] // math.prod(shape)))
    return [
        x[tuple(slice(n) for n in shape[len(shape) - x.dim() :])]
        if isinstance(x, torch.Tensor)
        else x
        for x in operands
    ]


def _within(domain: tuple[float, float], noise: NDArray[np.float32]) -> NDArray[np.float32]:
    """Clear of its ends, which rounding to 16 bits could pass."""
    low = domain[0] if domain[0] > -1e30 else min(domain[1], 4) - 8
    high = domain[1] if domain[1] < 1e30 else max(low, -4) + 8
    return np.asarray(low + (high - low) * (0.5 + 0.45 * np.tanh(noise)), np.float32)


def noise_like(
    operand: Argument, seed: int, positive: bool, domain: tuple[float, float] | None = None
) -> Argument:
    """Finite, non-zero values of an activation's size, with the operand's shape and strides."""
    if not isinstance(operand, torch.Tensor):
        return operand
    length = span(operand)
    noise = np.random.default_rng(seed).standard_normal(min(length, _NOISE_LENGTH), np.float32)
    noise += np.copysign(np.float32(0.01), noise)
    values = noise > 0 if operand.dtype == torch.bool else np.abs(noise) if positive else noise
    values = _within(domain, noise) if domain else values
    values = values * (operand.dtype != torch.int64)  # An index that every row has.
    block = torch.from_numpy(values).to(operand.device, operand.dtype)
    return block.repeat(-(-length // len(noise))).as_strided(operand.shape, operand.stride())


def _spread(count: int, wanted: int, device: torch.device) -> torch.Tensor:
    """Indices at both ends, where loops go wrong, and evenly between."""
    if count <= wanted:
        return torch.arange(count, device=device)
    ends = np.arange(max(wanted // 4, 1))
    between = np.linspace(len(ends), count - 1 - len(ends), wanted // 2).astype(np.int64)
    return torch.from_numpy(np.concatenate([ends, between, count - 1 - ends[::-1]])).to(device)


class Sample:
    """Some rows and columns of a layout: few enough to check in float64."""

    def __init__(
        self, layout: Layout, device: torch.device, elements: int = SAMPLED_ELEMENTS
    ) -> None:
        self._layout = layout
        columns = elements // min(layout.rows, 16)
        self._columns = _spread(
            layout.columns, layout.columns if layout.reduces else columns, device
        )
        self._rows = _spread(layout.rows, max(elements // len(self._columns), 2), device)

    def _pick(self, operand: torch.Tensor, layout: Layout, position: int) -> torch.Tensor:
        """As [rows or 1, columns or 1]."""
        access = layout.accesses[position]
        rows = self._rows if access in ("full", "row") else self._rows[:1]
        columns = self._columns if access in ("full", "column") else self._columns[:1]
        memory = operand.as_strided((span(operand),), (1,))
        return memory[layout.row_starts(position, rows)[:, None] + columns]

    def of_operands(self, operands: Sequence[Argument]) -> list[Argument]:
        return [
            self._pick(x, self._layout, position) if isinstance(x, torch.Tensor) else x
            for position, x in enumerate(operands)
        ]

    def of_output(self, output: torch.Tensor, extent: Extent = "elements") -> torch.Tensor:
        """Read by its own strides, as its user will read it."""
        layout = self._layout
        output = output.reshape(layout.shape_of(extent))
        if extent != "elements" or not layout.is_of(output):
            output = layout.empty(output.dtype, output.device, extent).copy_(output)
        return self._pick(output, layout.reading([extent]), 0)


def _poisoned(output: torch.Tensor, attempt: int) -> list[tuple[torch.Tensor, int]]:
    """Its bits in chunks, each with the poison that it was filled with."""
    integer = torch.int16 if output.element_size() == 2 else torch.int32
    poison = _POISONS[output.element_size()][attempt]
    bits = output.as_strided((output.numel(),), (1,)).view(integer).fill_(poison)
    return [(chunk, poison) for chunk in bits.split(_SCAN_ELEMENTS)]


def fills(outputs: Sequence[torch.Tensor], write: Callable[[], object]) -> bool:
    """Run `write` on poisoned `outputs`, and say whether it left none of the poison."""
    chunks = [chunk for output in outputs for chunk in _poisoned(output, 0)]
    write()
    suspects = [(bits == poison).nonzero()[:SAMPLED_ELEMENTS, 0].clone() for bits, poison in chunks]
    if not any(map(len, suspects)):
        return True
    chunks = [chunk for output in outputs for chunk in _poisoned(output, 1)]
    write()
    pairs = zip(chunks, suspects, strict=True)
    return not any(bool((bits[places] == poison).any()) for (bits, poison), places in pairs)
