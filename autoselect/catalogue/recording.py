"""The torch calls that a user's reference makes, recorded on tiny tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx.node import map_aggregate
from torch.overrides import TorchFunctionMode

from autoselect.catalogue.parameters import Constants
from autoselect.core.modes import originals_only
from autoselect.core.torch_internals import with_function_modes

_LARGEST_OUTSIDE_TENSOR = 256


class _Recorder(TorchFunctionMode):
    def __init__(self, operands: Sequence[torch.Tensor]) -> None:
        self.calls: list[object] = []
        # Each tensor is kept beside its number, so that its id is not used again.
        self._made = {id(x): (k, x) for k, x in enumerate(operands)}

    def _described(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return "a dtype" if isinstance(value, torch.dtype) else repr(value)
        if id(value) in self._made:
            return self._made[id(value)][0]
        return repr(value.tolist()) if value.numel() <= _LARGEST_OUTSIDE_TENSOR else object()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        results = result if isinstance(result, tuple | list) else [result]
        made = [x for x in results if isinstance(x, torch.Tensor)]
        if made or result is None:  # An answer, such as a size, counts where it is used.
            self.calls.append((func, map_aggregate((args, kwargs), self._described)))
        for x in made:
            self._made.setdefault(id(x), (len(self._made), x))
        return result


def calls_of(reference: Callable[..., Any], constants: Constants, dtype: torch.dtype) -> object:
    """`constants` has None in each tensor's place. What a failure gives is equal to nothing."""
    given = [torch.ones(1, dtype=dtype, device="cpu") if c is None else c for c in constants]
    recorder = _Recorder([x for x in given if isinstance(x, torch.Tensor)])
    try:
        with originals_only(), with_function_modes(), recorder:
            reference(*given)
    except Exception:
        return object()
    return recorder.calls


def depends_on_dtype(
    reference: Callable[..., Any], constants: Constants, dtype: torch.dtype
) -> bool:
    """As with `torch.finfo(x.dtype).eps`. In float64 it is then no truth for that dtype."""
    own, wide = (calls_of(reference, constants, each) for each in (dtype, torch.float64))
    return isinstance(own, list) and isinstance(wide, list) and own != wide
