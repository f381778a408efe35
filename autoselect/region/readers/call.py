"""What a reader is given, and how it refuses."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from autoselect.formula import tree
from autoselect.formula.terms import Term
from autoselect.region import graph

Value = Term | float
#: Called with a `Call`, and then with the torch call's own arguments. Tensors arrive as terms.
Reader = Callable[..., Term]

_OTHER_DIMENSION = (
    "a region reduces only the last dimension, or sums or averages everything. "
    "Lay the data out with that dimension last"
)


class NotFusable(Exception):
    """Its message, if it has one, tells the user what to do."""


def require(condition: object, advice: str = "") -> None:
    if not condition:
        raise NotFusable(advice)


def rounded(number: float, dtype: str) -> float:
    exact = torch.tensor(number, dtype=torch.float64, device="cpu")
    return float(exact.to(getattr(torch, dtype)))


@dataclass(frozen=True)
class Call:
    """One graph node being read. `result` builds terms of its dtype."""

    node: fx.Node
    result: Term

    @property
    def input_shape(self) -> graph.Shape:
        return graph.shape(graph.subject_of(self.node))

    def require_last(self, dim: Any) -> None:
        dims = list(dim) if isinstance(dim, tuple | list) else [dim]
        require(not isinstance(dim, bool))
        require(self.input_shape and dims in ([-1], [len(self.input_shape) - 1]), _OTHER_DIMENSION)

    def rounding(self, wide: Term) -> Term:
        """A step that was computed in float32, with the call's own dtype."""
        node, dtype = wide.node, self.result.dtype
        return Term(tree.node(node.op, dtype, node.args, node.value), dtype)
