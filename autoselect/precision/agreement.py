"""Rules for two runs that should give the same results, where neither is a float64 reference."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from autoselect.core.dtypes import FLOATS, dtype_name
from autoselect.core.tolerance import Tolerance
from autoselect.precision.bounds import bound_for, tensor_errors
from autoselect.precision.comparison import Array, as_stored, flat64
from autoselect.precision.verdict import Verdict


def agree_despite_order(got: Tensor, expected: Tensor) -> bool:
    """Of one kernel, reached in two ways. A device may sum in another order each time."""
    slack = 0.02 * float(expected.detach().nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(got, expected, rtol=0, atol=slack, equal_nan=True)


def is_sum_of(got: Tensor, terms: Tensor, divisor: int = 1) -> bool:
    """Over the dimensions that `got` lacks, in any order. Near overflow, any value will do."""
    expected, size = (
        x.sum_to_size(got.shape) / divisor for x in (terms.float(), terms.float().abs())
    )
    form = torch.finfo(got.dtype)
    allowed = 1e-4 * size + form.eps * (expected.abs() + form.tiny)
    is_near = (got.detach().float() - expected).abs() <= allowed
    return bool((is_near | ~(size < form.max / 2)).all())


def agree_to_last_place(got: Array, expected: Array, dtype: torch.dtype) -> bool:
    """Of two kernels of torch's for one function, such as `2 ** x` and exp2."""
    form = torch.finfo(dtype)
    return np.allclose(got, expected, 2 * form.eps, form.tiny, equal_nan=True)


def judge_written(
    name: str, parts: Iterable[tuple[Tensor, Tensor]], tolerance: str | Tolerance, spread: float
) -> Verdict:
    """What a rewritten kernel has left in a tensor, beside what the original left there.

    `spread` is how far the original's own runs differ, as with atomic additions.
    """
    worst = 0.0
    for got_part, expected_part in parts:
        got, expected = flat64(got_part), flat64(expected_part)
        if got_part.is_floating_point():
            dtype = own if (own := dtype_name(got_part.dtype)) in FLOATS else "float32"
            errors = tensor_errors(got, expected, bound_for(tolerance, dtype), dtype)
        else:
            errors = np.where((got_part == expected_part).numpy(), 0.0, np.inf)
        if spread:
            with np.errstate(invalid="ignore"):
                errors = np.fmin(errors, np.abs(got - expected) / (2 * spread))
        worst = max(worst, float(errors.max(initial=0.0)))
    # A verdict is stored and shared, so it quotes none of the caller's values.
    reason = f"an element of {name} differs from the original's" if worst > 1 else None
    return Verdict(as_stored(worst), reason)
