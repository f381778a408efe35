"""Evaluates a formula with torch, one operation at a time."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch

from autoselect.core.dtypes import FLOATS
from autoselect.core.errors import UnsupportedError
from autoselect.formula import primitives, tree
from autoselect.formula.tree import Node


def ideal_step(node: Node, *args: torch.Tensor) -> Any:
    match node.op:
        case "call":
            raise UnsupportedError("only Triton can run it")
        case "site" | "composite":
            return node.value.incumbent(*args)
        case "library":
            return getattr(torch, node.value)(*args)
        case "cast":
            return args[0].to(getattr(torch, node.dtype))
        case "bitcast":
            return args[0].to(getattr(torch, node.args[0].dtype)).view(getattr(torch, node.dtype))
    return (primitives.PRIMITIVES[node.op].in_torch or getattr(torch, node.op))(*args)


def _row_length(operands: Sequence[Any]) -> int:
    return max(x.shape[-1] for x in operands if isinstance(x, torch.Tensor) and x.dim())


def evaluate(
    root: Node, operands: Sequence[Any], exact: bool = False, step: Callable[..., Any] = ideal_step
) -> torch.Tensor:
    """Each step is computed in float32 and rounded to its own dtype, as torch and Triton do.

    With `exact` it is float64 throughout, and only explicit casts round. `step` is given each
    node and its arguments' values.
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
        elif node.op == "column":
            value = torch.arange(_row_length(operands), device=device)
        else:
            args = [values[arg] for arg in node.args]
            if node.op in primitives.REDUCTIONS:  # A value of the row counts once for each column.
                args = [args[0].expand(*args[0].shape[:-1], _row_length(operands))]
            value = step(node, *args)
        is_float = node.dtype in FLOATS
        if not (exact and is_float):
            value = value.to(own)
        values[node] = value.to(device, wide if is_float else own)
        for arg in node.args:
            uses[arg] -= 1
            if not uses[arg]:
                del values[arg]
    return values[root] if exact else values[root].to(getattr(torch, root.dtype))
