"""Results as float64 arrays, and the words that say where they went wrong."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from autoselect.precision.verdict import Example, Verdict

Array = NDArray[np.float64]
Mask = NDArray[np.bool_]


def flat64(tensor: torch.Tensor, shape: Sequence[int] | None = None) -> Array:
    """Widened on the host: Ascend computes float64 as float32."""
    host = tensor.detach().cpu().double()
    return (host if shape is None else host.expand(*shape)).reshape(-1).numpy()


def same_or_both_nan(a: Array, b: Array) -> Mask:
    return np.asarray((a == b) | (np.isnan(a) & np.isnan(b)))


def _number(value: float, digits: int = 7) -> str:
    return "NaN" if np.isnan(value) else f"{value:.{digits}g}"


def _ordinariness(inputs: Sequence[Array], where: NDArray[np.intp]) -> Array:
    """Low for the inputs that a reader would find most telling: near 1, and short to write."""
    score = np.zeros(len(where))
    for values in (operand[where] for operand in inputs):
        score += np.nan_to_num(np.abs(np.log2(np.abs(values))), nan=300, posinf=200)
        score += 0.5 * (values % 0.25 != 0) + 0.001 * (values < 0)
    return score


def as_stored(error: float) -> float | None:
    return float(f"{error:.3g}") if np.isfinite(error) else None


def conclude(
    errors: Array, got: Array, expected: Array, inputs: Sequence[Array], names: Sequence[str]
) -> Verdict:
    """`errors` are fractions of the tolerance, and inf where a result is of the wrong kind."""
    if not errors.size:
        return Verdict(0.0)
    worst = int(errors.argmax())
    error = as_stored(errors[worst])
    if errors[worst] <= 1:
        return Verdict(error)
    if error is None:
        wrong = np.flatnonzero(np.isinf(errors))
        with np.errstate(all="ignore"):
            worst = int(wrong[_ordinariness(inputs, wrong).argmin()])
    at = ", ".join(f"{n}={_number(v[worst])}" for n, v in zip(names, inputs, strict=True))
    digits = 9 if _number(got[worst]) == _number(expected[worst]) else 7
    example = Example(at, _number(got[worst], digits), _number(expected[worst], digits))
    return Verdict(error, f"{example.result} at {at}, expected {example.expected}", example)
