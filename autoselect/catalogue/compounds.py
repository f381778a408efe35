"""Ops of several steps, which only users' kernels have. Such a site lies beside its last step's.

The source does not show which factor is the scale, so there is a variant for each, and a race or
the compiler tells them apart.
"""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl

from autoselect.catalogue.definition import Definition

LN2 = tl.constexpr(0.6931471805599453)


def _op(
    name: str,
    reference: Callable[..., torch.Tensor],
    written: list[Any],
    others: list[Any],
) -> Definition:
    names = tuple(jit.fn.__name__ for jit in written)
    op = Definition(name, reference, reference, written_out=names)
    for jit in (*written, *others):
        op.variant(jit)
    return op


@triton.jit
def product(x, y):
    return tl.exp2(x * y)


@triton.jit
def ln2_in_second(x, y):
    """The A3 has no exp2, and multiplies by ln 2 itself."""
    return tl.exp(x * (y * LN2))


@triton.jit
def ln2_in_first(x, y):
    return tl.exp(y * (x * LN2))


@triton.jit
def minus_outside(x, y):
    return tl.exp(-(x * y))


@triton.jit
def minus_in_first(x, y):
    return tl.exp(-x * y)


@triton.jit
def minus_in_second(x, y):
    return tl.exp(x * -y)


@triton.jit
def left_to_right(x, y, z):
    return tl.exp(x * y * z)


@triton.jit
def first_apart(x, y, z):
    return tl.exp(x * (y * z))


@triton.jit
def second_apart(x, y, z):
    return tl.exp(y * (x * z))


@triton.jit
def plain(x):
    """inf once e^x overflows: past 88.7, or 11.1 in float16."""
    return tl.log(1 + tl.exp(x))


@triton.jit
def without_overflow(x):
    return tl.maximum(x, 0) + tl.log(1 + tl.exp(-tl.abs(x)))


@triton.jit
def compensated(x):
    """It puts back what 1 + small rounded away, which is all of a very small result."""
    small = tl.exp(-tl.abs(x))
    total = 1 + small
    return tl.maximum(x, 0) + (tl.log(total) + (small - (total - 1)) / total)


@triton.jit
def in_each_pass(x, y):
    return x / y


@triton.jit
def hoisted(x, y):
    """The halves stop Huawei's compiler from folding x * (1 / y) back into a division."""
    return x * (0.5 / (0.5 * y))


def _softplus(x: torch.Tensor) -> torch.Tensor:
    return torch.logaddexp(x, torch.zeros_like(x))


#: Only for a divisor that stays the same through the loop around it.
LOOP_DIVISION = _op("loop_div", torch.div, [in_each_pass], [hoisted])
COMPOUNDS = (
    _op(
        "scaled_exp2",
        lambda x, y: torch.exp2(x * y),
        [product],
        [ln2_in_second, ln2_in_first],
    ),
    _op(
        "decay", lambda x, y: torch.exp(-x * y), [minus_outside, minus_in_first], [minus_in_second]
    ),
    _op(
        "scaled_exp",
        lambda x, y, z: torch.exp(x * y * z),
        [left_to_right],
        [first_apart, second_apart],
    ),
    _op("softplus", _softplus, [plain], [without_overflow, compensated]),
    LOOP_DIVISION,
)
