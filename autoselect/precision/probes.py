"""The inputs that the gate tries: every 16-bit value, or a seeded sweep of the float32 range."""

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from autoselect.core.dtypes import FLOATS, HALVES

Values = NDArray[np.float32]

SWEEP = 2**20
# Where exponentials overflow or underflow, saturating functions settle, and logarithms cancel.
_EDGES = (1.0, 9.0, 11.09, 17.0, 44.36, 87.34, 88.72, 103.97, 126.0, 128.0, 149.0)


def as_tensor(values: NDArray[np.floating], dtype: str) -> torch.Tensor:
    return torch.from_numpy(np.ascontiguousarray(values)).to(getattr(torch, dtype))


def every_half(dtype: str) -> torch.Tensor:
    """In the order of their bit patterns."""
    return torch.from_numpy(np.arange(2**16, dtype=np.uint16).view(np.int16)).view(
        getattr(torch, dtype)
    )


@functools.cache
def special_values(dtype: str) -> Values:
    form = FLOATS[dtype]
    named = [0.0, 1.0, math.inf, form.smallest_subnormal, form.smallest_normal, form.largest]
    named += [2.0**exponent for exponent in (-126, 126, 23, 24, 31, 32)] + [2.0, 3.0, 100.0]
    integer = torch.int16 if dtype in HALVES else torch.int32
    bits = as_tensor(np.array(named), dtype).view(integer)
    around = torch.cat([bits, bits + 1, (bits - 1).clamp(min=0)]).view(getattr(torch, dtype))
    positive = np.unique(around.float().numpy())
    positive = positive[~np.isnan(positive)]
    return np.concatenate([positive, -positive, [np.nan]], dtype=np.float32)


def _sample(dtype: str, count: int, seed: int) -> Values:
    """Half of them spread over every exponent, half of the size that activations have."""
    random = np.random.default_rng(seed)
    if dtype in HALVES:
        spread = every_half(dtype).float().numpy()[random.integers(2**16, size=count)]
    else:
        spread = random.integers(2**32, size=count, dtype=np.uint32).view(np.float32)
    ordinary = random.standard_normal(count, dtype=np.float32) * 4
    return np.where(np.isnan(spread) | (random.random(count) < 0.5), ordinary, spread)


@functools.cache
def _float32_sweep() -> Values:
    random = np.random.default_rng(0)
    stride = 2**32 // (SWEEP // 2)
    bits = np.arange(0, 2**32, stride) + random.integers(stride, size=SWEEP // 2)
    spread = bits.astype(np.uint32).view(np.float32)
    dense = [random.uniform(-limit, limit, SWEEP // 8) for limit in (2, 12, 160)]
    near = [
        sign * edge * (1 + random.uniform(-width, width, SWEEP // 256))
        for edge, sign, width in itertools.product(_EDGES, (1, -1), (1e-2, 1e-4))
    ]
    grid = np.arange(-160, 160, 0.25)
    exact = [2.0 ** np.arange(-149, 128), np.arange(4096.0) ** 2, 10.0 ** np.arange(11)]
    parts = [special_values("float32"), grid, *exact, spread[~np.isnan(spread)], *dense, *near]
    return np.concatenate(parts, dtype=np.float32)


def _with_whole_numbers(values: Values, seed: int) -> Values:
    """In the last rows and columns, so that one operand is often a multiple of another."""
    corner = values[-max(values.shape[0] // 4, 1) :, -max(values.shape[1] // 4, 1) :]
    corner[:] = np.random.default_rng(seed).integers(1, 128, corner.shape)
    return values


def _with_equal_operands(tensors: list[torch.Tensor], accesses: Sequence[str]) -> None:
    """A band of one operand repeats another, since x / x and x - x are exact."""
    if "full" in accesses and len(tensors) > 1:
        full = tensors[list(accesses).index("full")]
        other = next(x for x in tensors if x is not full)
        band = slice(len(full) * 11 // 16, len(full) * 3 // 4)
        full[band] = other.expand_as(full)[band]


def operands(dtypes: Sequence[str], accesses: Sequence[str], seed: int = 0) -> list[torch.Tensor]:
    """One tensor per operand, shaped to be read with the given access.

    Operands alternate between taking the special values down the rows and along them, so
    neighbours meet in every pair. A scalar takes the value that `seed` selects.
    """
    if list(accesses) == ["full"]:
        sweep = every_half(dtypes[0]) if dtypes[0] in HALVES else None
        return [as_tensor(_float32_sweep(), "float32") if sweep is None else sweep]
    side = 128 if "scalar" in accesses or "number" in accesses else 512
    down = "row" in accesses
    tensors = []
    for position, (dtype, access) in enumerate(zip(dtypes, accesses, strict=True)):
        special = np.roll(special_values(dtype), position // 2)
        if access in ("scalar", "number"):
            tensors.append(as_tensor(scalar_values(dtype)[[seed]], dtype).reshape(()))
            continue
        shape = (1 if access == "column" else side, 1 if access == "row" else side)
        values = _sample(dtype, shape[0] * shape[1], seed * 64 + position).reshape(shape)
        values = _with_whole_numbers(values, position)
        if access == "row" or (
            access == "full" and not down and ("column" in accesses or position % 2)
        ):
            values[: len(special), : side // 2] = special[:, None]
        else:
            values[: side // 2, : len(special)] = special
        tensors.append(as_tensor(values, dtype))
    _with_equal_operands(tensors, accesses)
    return tensors


def moderate_operands(count: int) -> list[torch.Tensor]:
    """A quick sweep: round numbers in every pair, then sizes from 1e-4 to 1e3 with either sign."""
    random = np.random.default_rng(0)
    round_numbers = np.array([0, 1, -1, 0.5, -0.5, 2, -2, 3, -3, 100, -100])
    pairs = [
        np.repeat(round_numbers, len(round_numbers)),
        np.tile(round_numbers, len(round_numbers)),
    ]
    sweeps = 10 ** random.uniform(-4, 3, (count, 4096)) * random.choice([-1, 1], (count, 4096))
    return [
        as_tensor(np.concatenate([pairs[k % 2], sweep]), "float32")
        for k, sweep in enumerate(sweeps)
    ]


def scalar_values(dtype: str) -> Values:
    return np.concatenate([special_values(dtype), _sample(dtype, 16, 0)])


def moved_into(domain: tuple[float, float], values: torch.Tensor) -> torch.Tensor:
    """Those outside it are replaced: some by its ends, and the rest by values between."""
    largest = torch.finfo(values.dtype).max
    low, high = np.clip(domain, -largest, largest)
    share = np.random.default_rng(0).uniform(-0.01, 1.01, values.shape).clip(0, 1)
    inside = torch.as_tensor(low * (1 - share) + high * share).to(values.dtype)
    return torch.where((values < domain[0]) | (values > domain[1]), inside, values)


@functools.cache
def _short_sweep() -> Values:
    sizes = [
        np.arange(0, 160, 0.25),
        np.linspace(0, 12, 384) + 0.01,
        np.geomspace(1e-45, 3e38, 300),
        np.geomspace(1e-4, 1, 64),
        2.0 ** np.arange(-149, 128, 3),
        np.array(_EDGES),
    ]
    signed = [sign * part for part in sizes for sign in (1, -1)]
    return np.concatenate([special_values("float32"), *signed], dtype=np.float32)


def mixed_operands(dtypes: Sequence[str], count: int) -> list[torch.Tensor]:
    """Flat operands, for any number of them. In each eighth they meet in another way."""
    random, part = np.random.default_rng(0), count // 8
    columns: list[Values] = []
    for position, dtype in enumerate(dtypes):
        special, ordinary = special_values(dtype), random.standard_normal(part) * 4
        swept, whole = random.choice(_short_sweep(), part), random.integers(-16, 128, part)
        kinds = np.stack([random.choice(special, part), swept, ordinary, whole])
        values = np.concatenate(
            [
                *kinds,
                *(random.permuted(kinds, axis=0)[:3]),
                _sample(dtype, part, position),
            ],
            dtype=np.float32,
        )
        # Some repeat an earlier operand or nearly do, since a difference of the two then cancels.
        for earlier in columns:
            chosen = np.flatnonzero(random.random(len(values)) < 0.25 / len(columns))
            beside = random.choice([0, 0, 1], len(chosen)) * random.standard_normal(len(chosen))
            values[chosen] = earlier[chosen] * random.choice([1, 1, -1], len(chosen)) + beside
        columns.append(values)
    return [as_tensor(values, dtype) for values, dtype in zip(columns, dtypes, strict=True)]


def few_operands(dtypes: Sequence[str]) -> list[torch.Tensor]:
    """For screening many forms quickly. Those that pass still have the gate to face."""
    if len(dtypes) == 1:
        return [as_tensor(_short_sweep(), dtypes[0])]
    return mixed_operands(dtypes, 2**13)
