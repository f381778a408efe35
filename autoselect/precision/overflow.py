"""The rule of `advise`, for a formula that overflows on ordinary inputs."""

from collections.abc import Sequence

import torch
from torch import Tensor

from autoselect.core.dtypes import FLOATS
from autoselect.formula.evaluation import evaluate
from autoselect.formula.tree import Node

# float64's own exponential overflows a little further on.
_LARGEST_INPUT = 700
# A true value beyond this is no ordinary result, and overflowing on it is no fault.
_LARGEST_RESULT = 1e4


def sweep(dtype: str) -> Tensor:
    """The most ordinary first, so that the first that fails is the one to show."""
    large = torch.arange(4, 4 * _LARGEST_INPUT + 1) / 4
    sizes = torch.cat([large, 2.0 ** -torch.arange(1.0, 31)]).to(getattr(torch, dtype))
    return torch.stack([sizes, -sizes], 1).flatten()


def is_ordinary(formula: Node, inputs: Sequence[Tensor]) -> Tensor:
    return evaluate(formula, inputs, exact=True).abs() <= _LARGEST_RESULT


def fails(formula: Node, inputs: Sequence[Tensor]) -> Tensor:
    """Where the true value is ordinary, and the formula's is not finite."""
    if formula.dtype not in FLOATS:
        return torch.tensor([False])
    return is_ordinary(formula, inputs) & ~evaluate(formula, inputs).isfinite()
