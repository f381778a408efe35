"""Ops of several steps, which only users' kernels have. Such a site lies beside its last step's.

The source does not show which factor is the scale, so there is a variant for each, and a race or
the compiler tells them apart.
"""

import math
from collections.abc import Callable
from functools import partial

import torch

from autoselect.catalogue.definition import Definition
from autoselect.catalogue.variant import Variant
from autoselect.core.calls import Function
from autoselect.formula import tree
from autoselect.formula.tree import Node

exp, exp2, log, absolute, maximum = (
    partial(tree.apply, name) for name in ("exp", "exp2", "log", "abs", "maximum")
)
LN2 = math.log(2)


def _op(name: str, reference: Function, written: int, **forms: Callable[..., Node]) -> Definition:
    """The first `written` of its forms are those that are looked for in a kernel."""
    op = Definition(name, reference, reference, written_out=tuple(forms)[:written])
    for variant, formula in forms.items():
        op.add(Variant.of_formula(variant, formula))
    return op


def _compensated(x: Node) -> Node:
    """It puts back what 1 + small rounded away, which is all of a very small result."""
    small = exp(-absolute(x))
    total = 1 + small
    return maximum(x, 0) + (log(total) + (small - (total - 1)) / total)


#: Only for a divisor that stays the same through the loop around it.
LOOP_DIVISION = _op(
    "loop_div",
    torch.div,
    written=1,
    in_each_pass=lambda x, y: x / y,
    # The halves stop Huawei's compiler from folding x * (1 / y) back into a division.
    hoisted=lambda x, y: x * (0.5 / (0.5 * y)),
)
COMPOUNDS = (
    _op(
        "scaled_exp2",
        lambda x, y: torch.exp2(x * y),
        written=1,
        product=lambda x, y: exp2(x * y),
        # The A3 has no exp2, and multiplies by ln 2 itself.
        ln2_in_second=lambda x, y: exp(x * (y * LN2)),
        ln2_in_first=lambda x, y: exp(y * (x * LN2)),
    ),
    _op(
        "decay",
        lambda x, y: torch.exp(-x * y),
        written=2,
        minus_outside=lambda x, y: exp(-(x * y)),
        minus_in_first=lambda x, y: exp(-x * y),
        minus_in_second=lambda x, y: exp(x * -y),
    ),
    _op(
        "scaled_exp",
        lambda x, y, z: torch.exp(x * y * z),
        written=1,
        left_to_right=lambda x, y, z: exp(x * y * z),
        first_apart=lambda x, y, z: exp(x * (y * z)),
        second_apart=lambda x, y, z: exp(y * (x * z)),
    ),
    _op(
        "softplus",
        lambda x: torch.logaddexp(x, torch.zeros_like(x)),
        written=1,
        plain=lambda x: log(1 + exp(x)),  # inf past 88.7, or 11.1 in float16.
        without_overflow=lambda x: maximum(x, 0) + log(1 + exp(-absolute(x))),
        compensated=_compensated,
    ),
    LOOP_DIVISION,
)
