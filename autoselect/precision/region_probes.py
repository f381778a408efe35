"""The inputs that a region is judged on. Each case is its operands as [rows or 1, columns or 1]."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from autoselect.backends.layout import Argument, Layout
from autoselect.core.dtypes import FLOATS, dtype_name
from autoselect.precision import probes, trial_data
from autoselect.precision.bounds import Bound

Case = list[Argument]

#: The size of a case that is judged by its values.
ELEMENTS = 2**12
# Hard cases take every so many values of a longer sweep, or rows of a larger matrix.
_MOST_SWEPT, _MOST_SUMMED = 2**18, 2**20
# Powers of two. An op's absolute slack shows only in some range of sizes, so there are several.
_SCALES = (0, -10, -20, -30, 10)
_DOWN, _UP = -13, 10
_FLOAT16_SCALES = (-13, 6)


def _varying(operands: Sequence[Any], layout: Layout) -> dict[int, torch.Tensor]:
    pairs = enumerate(zip(operands, layout.accesses, strict=True))
    return {k: x for k, (x, access) in pairs if access not in ("scalar", "number")}


def _float_dtype(operand: torch.Tensor) -> torch.dtype:
    return operand.dtype if operand.is_floating_point() else torch.float32


def as_scalar(operand: torch.Tensor) -> torch.Tensor:
    """A tensor whose elements are all one and the same, as a 1x1 matrix."""
    return operand.as_strided((1, 1), (0, 1))


def _with_callers_scalars(
    made: dict[int, torch.Tensor], operands: Sequence[Any], layout: Layout
) -> Case:
    """Values that were made for a mask become one, by their sign. Indices go all over the row."""
    for k, values in made.items():
        if operands[k].dtype == torch.bool:
            made[k] = values > 0
        elif operands[k].dtype == torch.int64:
            rows = torch.arange(len(values), device="cpu")[:, None]
            made[k] = torch.where(rows % 4 == 0, 0, -(rows**3)) % layout.columns
    return [
        made[k].to(x.device) if k in made else x if access == "number" else as_scalar(x)
        for k, (x, access) in enumerate(zip(operands, layout.accesses, strict=True))
    ]


def _rows_of_every_size(dtype: str, access: str, columns: int, seed: int) -> torch.Tensor:
    """For a sum: rows scaled across the range, and rows that hold one special value.

    The scales stop short of where the order of addition decides whether a sum overflows.
    """
    random = np.random.default_rng(seed)
    if access == "column":
        return probes.as_tensor(random.standard_normal((1, columns)), dtype)
    top = 10 if dtype == "float16" else 100
    spread = np.roll([0.0, *2.0 ** np.linspace(-top, top, 23), *[1.0] * 8], 5 * seed)
    # At 2^61 a sum of squares overflows, and their mean does not. The operands take turns.
    scales = np.append(np.where(np.arange(3) == seed % 3, 2.0 ** min(61, top), 1.0), spread)
    firsts = np.array([*scales[:-8], 0, np.inf, -np.inf, np.nan, 100, -100, 3000, -3000])
    rows = np.arange(0, len(scales), min(max(len(scales) * columns // _MOST_SUMMED, 1), 9))
    values = random.uniform(0.5, 2, (len(rows), columns)) * scales[rows, None]
    values[::2] *= random.choice([-1, 1, 1, 1], columns)
    values[:, 0] = firsts[rows]
    return probes.as_tensor(values[:, :1] if access == "row" else values, dtype)


def hard(operands: Sequence[Any], layout: Layout, bound: Bound) -> list[Case]:
    """Special values and every exponent, where a kernel must be finite just if the original is."""
    varying = _varying(operands, layout)
    dtypes = [dtype_name(_float_dtype(x)) for x in varying.values()]
    accesses = [layout.accesses[k] for k in varying]
    if layout.reduces:
        kinds = enumerate(zip(dtypes, accesses, strict=True))
        made = [_rows_of_every_size(d, a, layout.columns, seed) for seed, (d, a) in kinds]
    else:
        made = probes.operands(dtypes, accesses)
        if len(made[0]) > _MOST_SWEPT:
            named = len(probes.special_values(dtypes[0]))
            made = [torch.cat([x[:named], x[:: len(x) // _MOST_SWEPT]]) for x in made]
        made = [x.reshape(1, -1) if layout.is_flat or x.dim() == 1 else x for x in made]
    if bound.may_flush_subnormals:
        limits = [0 if d == "float16" else FLOATS[d].smallest_normal for d in dtypes]
        made = [x.masked_fill(x.abs() < limit, 0) for x, limit in zip(made, limits, strict=True)]
    if not bound.probes_nan:
        made = [x.masked_fill(x.isnan(), 1) for x in made]
    # A call site that has one row may not be able to take more.
    is_one_row = layout.reduces and layout.rows == 1
    parts = zip(*(x.split(1) for x in made), strict=True) if is_one_row else [tuple(made)]
    return [
        _with_callers_scalars(dict(zip(varying, part, strict=True)), operands, layout)
        for part in parts
    ]


def noise(operands: Sequence[Any], layout: Layout) -> Case:
    """Ordinary values, since the caller's own may be all zeros."""
    columns = layout.columns if layout.reduces else ELEMENTS if layout.is_flat else 128
    rows = 1 if layout.rows == 1 else max(ELEMENTS // columns, 2)
    made = {}
    for k, x in _varying(operands, layout).items():
        access = layout.accesses[k]
        shape = (1 if access == "column" else rows, 1 if access == "row" else columns)
        values = trial_data.noise_like(torch.empty(shape, dtype=_float_dtype(x)), k, positive=False)
        assert isinstance(values, torch.Tensor)
        made[k] = values + 1 if layout.reduces else values  # So that a sum does not cancel.
    return _with_callers_scalars(made, operands, layout)


def whole_numbers(case: Case, layout: Layout) -> Case:
    """Of which many results are exact."""
    varying = {k: x for k, x in _varying(case, layout).items() if x.is_floating_point()}
    return [(varying[k] * 8).round() if k in varying else x for k, x in enumerate(case)]


def _scaled(x: torch.Tensor, exponent: int) -> torch.Tensor:
    if x.dtype == torch.float16:
        exponent = int(np.clip(exponent, *_FLOAT16_SCALES))
    return x * 2.0**exponent


def at_every_scale(case: Case, layout: Layout) -> list[Case]:
    """All operands scaled alike, and then each one scaled down while the others go up."""
    varying = {k: x for k, x in _varying(case, layout).items() if x.is_floating_point()}
    choices = [dict.fromkeys(varying, exponent) for exponent in _SCALES]
    if len(varying) > 1:
        choices += [dict.fromkeys(varying, _UP) | {k: _DOWN} for k in varying]
    return [
        [_scaled(varying[k], exponents[k]) if k in varying else x for k, x in enumerate(case)]
        for exponents in choices
    ]
