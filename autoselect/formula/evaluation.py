"""Evaluates a formula with torch, one operation at a time."""

import operator
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch

from autoselect.core.dtypes import FLOATS
from autoselect.core.errors import UnsupportedError
from autoselect.formula import primitives, tree
from autoselect.formula.tree import Node

_SAME_NAME = (
    *("add", "sub", "mul", "neg", "abs", "pow", "where", *primitives.COMPARISONS),
    *(name for name in primitives.FUNCTIONS if name != "sqrt_rn"),
)
_OF_VALUES: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, name) for name in _SAME_NAME},
    **dict.fromkeys(primitives.DIVISIONS, torch.div),
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "shl": operator.lshift,
    "shr": operator.rshift,
    # Not torch.fmax and fmin, which let a signalling NaN through.
    "maximum": lambda a, b: torch.where((a > b) | b.isnan(), a, b),
    "minimum": lambda a, b: torch.where((a < b) | b.isnan(), a, b),
    "maximum_nan": torch.maximum,
    "minimum_nan": torch.minimum,
    "sqrt_rn": torch.sqrt,
    "fma": lambda a, b, c: (a.double() * b + c).to(a.dtype),
    "fence": lambda x: x,
    "sum": lambda x: x.sum(-1, keepdim=True),
    "mean": lambda x: x.mean(-1, keepdim=True),
    "max": lambda x: x.masked_fill(x.isnan(), -torch.inf).amax(-1, keepdim=True),
    "sum_exp": lambda x: (x - x.amax(-1, keepdim=True)).exp().sum(-1, keepdim=True),
}


def _only_triton(node: Node, *args: torch.Tensor) -> torch.Tensor:
    raise UnsupportedError("only Triton can run it")


def _of_values(node: Node, *args: torch.Tensor) -> Any:
    return _OF_VALUES[node.op](*args)


def _bitcast(node: Node, x: torch.Tensor) -> torch.Tensor:
    return x.to(getattr(torch, node.args[0].dtype)).view(getattr(torch, node.dtype))


# Each is called with the node and its arguments' values.
IN_TORCH: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(_OF_VALUES, _of_values),
    "library": lambda node, x: getattr(torch, node.value)(x),
    "cast": lambda node, x: x.to(getattr(torch, node.dtype)),
    "bitcast": _bitcast,
    "call": _only_triton,
    "site": lambda node, *args: node.value.incumbent(*args),
}


def _row_length(operands: Sequence[Any]) -> int:
    return max(x.shape[-1] for x in operands if isinstance(x, torch.Tensor) and x.dim())


def evaluate(root: Node, operands: Sequence[Any], exact: bool = False) -> torch.Tensor:
    """Each step is computed in float32 and rounded to its own dtype, as torch and Triton do.

    With `exact` it is float64 throughout, and only explicit casts round.
    """
    device = next(x.device for x in operands if isinstance(x, torch.Tensor))
    wide = torch.float64 if exact else torch.float32
    nodes = tree.walk(root)
    uses = Counter(arg for node in nodes for arg in node.args)
    values: dict[Node, torch.Tensor] = {}
    for node in nodes:
        own = getattr(torch, node.dtype)
        if node.op in ("input", "const"):
            value = operands[node.value] if node.op == "input" else node.value
            if not isinstance(value, torch.Tensor):
                value = torch.tensor(value, dtype=torch.float64)
        else:
            args = [values[arg] for arg in node.args]
            if node.op in primitives.REDUCTIONS:  # A value of the row counts once for each column.
                args = [args[0].expand(*args[0].shape[:-1], _row_length(operands))]
            value = IN_TORCH[node.op](node, *args)
        is_float = node.dtype in FLOATS
        if not (exact and is_float):
            value = value.to(own)
        values[node] = value.to(device, wide if is_float else own)
        for arg in node.args:
            uses[arg] -= 1
            if not uses[arg]:
                del values[arg]
    return values[root] if exact else values[root].to(getattr(torch, root.dtype))
