"""An op of several steps that only users' kernels have. Its site lies beside its last step's."""

from functools import partial

import torch

from autoselect.catalogue.definition import Definition
from autoselect.catalogue.variant import Variant
from autoselect.formula import tree
from autoselect.formula.tree import Node

exp, log, absolute, maximum = (
    partial(tree.apply, name) for name in ("exp", "log", "abs", "maximum")
)


def _softplus(x: torch.Tensor) -> torch.Tensor:
    return torch.logaddexp(x, torch.zeros_like(x))


def _compensated(x: Node) -> Node:
    """It puts back what 1 + small rounded away, which is all of a very small result."""
    small = exp(-absolute(x))
    total = 1 + small
    return maximum(x, 0) + (log(total) + (small - (total - 1)) / total)


SOFTPLUS = Definition("softplus", _softplus, _softplus, written_out=("plain",))
for name, formula in {
    "plain": lambda x: log(1 + exp(x)),  # inf past 88.7, or 11.1 in float16.
    "without_overflow": lambda x: maximum(x, 0) + log(1 + exp(-absolute(x))),
    "compensated": _compensated,
}.items():
    SOFTPLUS.add(Variant.of_formula(name, formula))

COMPOUNDS = (SOFTPLUS,)
