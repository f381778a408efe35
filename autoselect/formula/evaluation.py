"""Evaluates a formula with torch, one operation at a time."""

import operator
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch

from autoselect.dtypes import FLOATS
from autoselect.errors import UnsupportedError
from autoselect.formula import tree
from autoselect.formula.tree import Node

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(tree.DIVISIONS, torch.div),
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
}


def _compute(node: Node, args: list[torch.Tensor]) -> Any:
    if node.op == "cast":
        return args[0].to(getattr(torch, node.dtype))
    if node.op == "bitcast":
        return args[0].to(getattr(torch, node.args[0].dtype)).view(getattr(torch, node.dtype))
    if node.op == "call":
        raise UnsupportedError("only Triton can run it")
    name = node.value if node.op == "library" else node.op
    return (_FUNCTIONS.get(name) or getattr(torch, name))(*args)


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
            value = _compute(node, [values[arg] for arg in node.args])
        is_float = node.dtype in FLOATS
        if not (exact and is_float):
            value = value.to(own)
        values[node] = value.to(device, wide if is_float else own)
        for arg in node.args:
            uses[arg] -= 1
            if not uses[arg]:
                del values[arg]
    return values[root] if exact else values[root].to(getattr(torch, root.dtype))
