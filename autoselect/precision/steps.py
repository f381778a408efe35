"""The user's own code as a reference: run in float64, one step at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch

from autoselect.core.calls import Function
from autoselect.core.dtypes import FLOATS

# A float32 variant is good to a few last places, not to half of one.
_LEAST_NUDGE = 2 * FLOATS["float32"].epsilon
# Given a step's number, its float64 result and its own dtype, it gives what later steps read.
AfterStep = Callable[[int, torch.Tensor, str], torch.Tensor]


@dataclass(frozen=True)
class Nudge:
    """Moves one step's result as far as rounding could. The opposite sign mirrors each move."""

    step: int
    sign: int

    def __call__(self, step: int, result: torch.Tensor, dtype: str) -> torch.Tensor:
        if step != self.step:
            return result
        form, values = FLOATS[dtype], result.detach().numpy()
        directions = np.random.default_rng(step).integers(2, size=values.shape) * 2 - 1
        relative = np.abs(values) * max(form.epsilon / 2, _LEAST_NUDGE)
        distance = np.where(values == 0, 0, np.maximum(relative, form.smallest_subnormal / 2))
        # Behind autograd's back, so that a derivative that reads the result sees the moved one.
        np.add(values, self.sign * directions * distance, out=values, where=np.isfinite(values))
        return result


def as_it_is(step: int, result: torch.Tensor, dtype: str) -> torch.Tensor:
    return result


def nan_unless_exact(step: int, result: torch.Tensor, dtype: str) -> torch.Tensor:
    return result.where(result.to(getattr(torch, dtype)) == result, torch.nan)


class Original(Protocol):
    """The code that a region's kernel replaces."""

    run: Function
    #: Equal only for the same calls with the same arguments.
    digest: str

    @property
    def rounding_steps(self) -> Sequence[int]: ...

    def on_matrices(self, *operands: Any) -> Any:
        """On [rows or 1, columns or 1]. So are its results, which for a total are the terms."""

    def in_float64(self, operands: Sequence[Any], after: AfterStep = as_it_is) -> Any:
        """The same in float64, on the CPU. A cast still rounds, but what follows is wide again."""
