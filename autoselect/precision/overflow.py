"""The rule of `advise`, for a formula that overflows on ordinary inputs."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from autoselect.core.dtypes import FLOATS
from autoselect.formula import primitives, tree
from autoselect.formula.evaluation import evaluate
from autoselect.formula.tree import Node

# float64's own exponential overflows a little further on.
_LARGEST_INPUT = 700
# A true value beyond this is no ordinary result, and overflowing on it is no fault.
_LARGEST_RESULT = 1e4
# With float32's range, these cannot take a swept input to inf on the way to an ordinary result.
_HARMLESS = {"input", "const", "cast", "add", "sub", "mul", "and", "or", "not"}
_HARMLESS |= {*primitives.PASSING_ON, *primitives.COMPARISONS}


@functools.cache
def sweep(dtype: str) -> Tensor:
    """The most ordinary first, so that the first that fails is the one to show."""
    large = torch.arange(4, 4 * _LARGEST_INPUT + 1) / 4
    sizes = torch.cat([large, 2.0 ** -torch.arange(1.0, 31)]).to(getattr(torch, dtype))
    return torch.stack([sizes, -sizes], 1).flatten()


def inputs_for(swept: Node, count: int) -> list[Tensor]:
    """One input takes the whole sweep, and each of the others is an ordinary number."""
    held = [torch.tensor([0.75 + k % 8 / 8]) for k in range(count)]
    held[swept.value] = sweep(swept.dtype)
    return held


def is_ordinary(formula: Node, inputs: Sequence[Tensor]) -> Tensor:
    return evaluate(formula, inputs, exact=True).abs() <= _LARGEST_RESULT


def fails(formula: Node, inputs: Sequence[Tensor]) -> Tensor:
    """Where the true value is ordinary, and the formula's is not finite."""
    if formula.dtype not in FLOATS:
        return torch.tensor([False])
    overflows = ~evaluate(formula, inputs).isfinite()
    return overflows & is_ordinary(formula, inputs) if overflows.any() else overflows


@functools.lru_cache(maxsize=4096)
def first_failure(formula: Node, swept: Node, count: int) -> int | None:
    """Its position in the sweep of one of the formula's `count` inputs."""
    if all(node.op in _HARMLESS and node.dtype != "float16" for node in tree.walk(formula)):
        return None
    given = inputs_for(swept, count)
    wrong = fails(formula, given)
    # A product with 0 is no fault of the line's: its other factor has overflowed truly.
    if wrong.any() and evaluate(formula, given, exact=True).nan_to_num().any():
        return int(wrong.int().argmax())
    return None
