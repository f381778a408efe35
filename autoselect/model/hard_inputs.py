"""Inputs on which a region must stay finite wherever the original does."""

from collections.abc import Sequence

import numpy as np
import torch

from autoselect.backends.layout import Argument, Layout
from autoselect.backends.triton_source import MAX_REDUCED_ROW
from autoselect.dtypes import FLOATS, dtype_name
from autoselect.selection import probes
from autoselect.selection.gate import conclude, flat64
from autoselect.store.decision import Verdict
from autoselect.tolerance import Bound


def _rows_of_every_size(dtype: str, access: str, columns: int, seed: int) -> torch.Tensor:
    """For a sum: rows scaled across the range, and rows that hold one special value.

    The scales stop short of where the order of addition decides whether a sum overflows.
    """
    random = np.random.default_rng(seed)
    top = 10 if dtype == "float16" else 100
    scales = [0.0, *2.0 ** np.linspace(-top, top, 23), *[1.0] * 8]
    values = random.uniform(0.5, 2, (len(scales), columns)) * np.roll(scales, 5 * seed)[:, None]
    values[::2] *= random.choice([-1, 1, 1, 1], columns)
    values[-8:, 0] = [0, np.inf, -np.inf, np.nan, 100, -100, 3000, -3000]
    if access == "column":
        values = random.standard_normal((1, columns))
    return probes.as_tensor(values[:, :1] if access == "row" else values, dtype)


def hard_operands(operands: Sequence[Argument], layout: Layout, bound: Bound) -> list[Argument]:
    """Scalars keep the caller's values."""
    varied = {
        k: (dtype_name(x.dtype), access, x.device)
        for k, (x, access) in enumerate(zip(operands, layout.accesses, strict=True))
        if isinstance(x, torch.Tensor) and access != "scalar"
    }
    dtypes, accesses, devices = zip(*varied.values(), strict=True)
    if layout.reduces:
        made = [
            _rows_of_every_size(d, a, min(layout.columns, MAX_REDUCED_ROW), k)
            for k, (d, a, _) in enumerate(varied.values())
        ]
    else:
        made = probes.operands(dtypes, accesses)
    if bound.may_flush_subnormals:
        limits = [0 if d == "float16" else FLOATS[d].smallest_normal for d in dtypes]
        made = [x.masked_fill(x.abs() < limit, 0) for x, limit in zip(made, limits, strict=True)]
    hard = dict(zip(varied, (x.to(devices[0]) for x in made), strict=True))
    return [
        hard.get(k, x.reshape(()) if isinstance(x, torch.Tensor) and k not in hard else x)
        for k, x in enumerate(operands)
    ]


def verdict_on(
    errors: np.ndarray,
    got: np.ndarray,
    expected: np.ndarray,
    operands: Sequence[Argument],
    shape: Sequence[int],
) -> Verdict:
    """Names the operands x0, x1, ... as a region's formula does."""
    failed = bool(errors.size and errors.max() > 1)
    inputs = [flat64(torch.as_tensor(x), shape) for x in operands] if failed else []
    return conclude(errors, got, expected, inputs, [f"x{k}" for k in range(len(inputs))])


def stays_finite(
    result: torch.Tensor, original: torch.Tensor, truth: torch.Tensor, operands: Sequence[Argument]
) -> Verdict:
    """Near the largest number either may round to inf, and the original may be finite by luck."""
    got, theirs = flat64(result), flat64(original, result.shape)
    limit = FLOATS[dtype_name(result.dtype)].largest / 2
    must_be_finite = (np.abs(theirs) < limit) & ~(np.abs(flat64(truth, result.shape)) > limit)
    errors = np.where(must_be_finite & ~np.isfinite(got), np.inf, 0.0)
    return verdict_on(errors, got, theirs, operands, result.shape)
