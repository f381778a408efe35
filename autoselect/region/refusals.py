"""Calls that a kernel leaves to the original, which knows what eager does with them."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from autoselect.core.calls import Function
from autoselect.core.dtypes import FLOATS
from autoselect.formula import primitives, terms, tree
from autoselect.precision import trial_data
from autoselect.region.region import Region


def unless_write_is_unsafe(
    run: Function, original: Function, destinations: Collection[int], operands: Sequence[Any]
) -> Function:
    """An alias would see a destination half written, and eager refuses an inference tensor."""
    tensors = {k: x for k, x in enumerate(operands) if torch.is_tensor(x)}
    sizes = {k: trial_data.span(x) * x.element_size() for k, x in tensors.items()}
    pairs = [(written, k) for written in destinations for k in sizes if k != written]

    def checked(*given: Any) -> torch.Tensor:
        starts = {k: given[k].data_ptr() for k in sizes}
        is_unsafe = any(-sizes[b] < starts[b] - starts[a] < sizes[a] for a, b in pairs)
        if not torch.is_inference_mode_enabled():
            is_unsafe |= any(given[k].is_inference() for k in destinations)
        return (original if is_unsafe else run)(*given)

    return checked


def unless_index_is_outside(
    run: Function, original: Function, operands: Sequence[Any], columns: int
) -> Function:
    """torch looks at the indices in a gather from nothing, so a device need not be waited for."""
    stand_ins = {
        k: x.new_zeros((), dtype=torch.bool).expand(*x.shape[:-1], columns)
        for k, x in enumerate(operands)
        if torch.is_tensor(x) and x.dtype == torch.int64
    }

    def checked(*given: Any) -> torch.Tensor:
        try:
            for k, rows in stand_ins.items():
                rows.gather(-1, given[k])
        except (RuntimeError, IndexError):
            return original(*given)
        return run(*given)

    return checked if stand_ins else run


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
