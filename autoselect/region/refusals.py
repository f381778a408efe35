"""Calls that a kernel leaves to the original, which knows what eager does with them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from autoselect.core.calls import Function
from autoselect.core.dtypes import FLOATS
from autoselect.formula import primitives, terms, tree
from autoselect.precision import trial_data
from autoselect.region.region import Region


def unless_write_is_unsafe(run: Function, original: Function, destination: int) -> Function:
    """An alias would see the destination half written, and eager refuses an inference tensor."""

    def checked(*given: Any) -> torch.Tensor:
        target = given[destination]
        others = (x for k, x in enumerate(given) if k != destination and torch.is_tensor(x))
        is_refused = target.is_inference() and not torch.is_inference_mode_enabled()
        is_unsafe = is_refused or any(trial_data.overlap(target, x) for x in others)
        return (original if is_unsafe else run)(*given)

    return checked


def unless_number_overflows(run: Function, region: Region, operands: Sequence[Any]) -> Function:
    """Eager refuses a bound or a branch that its dtype cannot hold."""
    limits = [
        (arg.value, FLOATS[node.dtype].largest)
        for node in tree.walk(terms.unmarked(region.written))
        if node.op in ("where", *primitives.EXTREMA)
        for arg in node.args
        if arg.op == "input" and not torch.is_tensor(operands[arg.value])
    ]

    def checked(*given: Any) -> torch.Tensor:
        overflows = any(limit < abs(given[k]) < math.inf for k, limit in limits)
        return (region.original if overflows else run)(*given)

    return checked if limits else run


def unless_outside(
    domain: tuple[float, float], run: Function, original: Function, is_capturing: Callable[[], bool]
) -> Function:
    """A NaN counts as outside. A graph that is being captured cannot wait for the answer."""

    def is_inside(operand: torch.Tensor) -> bool:
        low, high = torch.stack(torch.aminmax(operand.detach())).tolist()
        return bool(domain[0] <= low and high <= domain[1])

    def checked(*given: Any) -> torch.Tensor:
        return (run if not is_capturing() and all(map(is_inside, given)) else original)(*given)

    return checked
