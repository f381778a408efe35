"""What a user's reference is seen to do on tiny tensors."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Literal

import torch
from torch.fx.node import map_aggregate
from torch.overrides import TorchFunctionMode

from autoselect.catalogue.parameters import Constants
from autoselect.core.modes import originals_only
from autoselect.core.torch_internals import with_function_modes

Reach = Literal["its own", "its row", "its row's one", "other rows", "several results"]

_LARGEST_OUTSIDE_TENSOR = 256


class _Recorder(TorchFunctionMode):
    def __init__(self, operands: Sequence[torch.Tensor]) -> None:
        self.calls: list[object] = []
        self.has_asked_the_shape = False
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
        self.has_asked_the_shape |= type(result) in (int, torch.Size, tuple) and not made
        if made or result is None:  # An answer, such as a size, counts where it is used.
            self.calls.append((func, map_aggregate((args, kwargs), self._described)))
        for x in made:
            self._made.setdefault(id(x), (len(self._made), x))
        return result


def _recorded(
    reference: Callable[..., Any], constants: Constants, dtype: torch.dtype
) -> tuple[_Recorder, bool]:
    """And whether it ran to its end. `constants` has None in each tensor's place."""
    given = [torch.ones(1, dtype=dtype, device="cpu") if c is None else c for c in constants]
    recorder = _Recorder([x for x in given if isinstance(x, torch.Tensor)])
    try:
        with originals_only(), with_function_modes(), recorder:
            reference(*given)
    except Exception:
        return recorder, False
    return recorder, True


def calls_of(reference: Callable[..., Any], constants: Constants, dtype: torch.dtype) -> object:
    """What a failure gives is equal to nothing."""
    recorder, has_ended = _recorded(reference, constants, dtype)
    return recorder.calls if has_ended else object()


def asks_the_shape(reference: Callable[..., Any], constants: Constants) -> bool:
    """Then it may compute something else on a caller's tensors than on the gate's."""
    return _recorded(reference, constants, torch.float32)[0].has_asked_the_shape


def depends_on_dtype(
    reference: Callable[..., Any], constants: Constants, dtype: torch.dtype
) -> bool:
    """As with `torch.finfo(x.dtype).eps`. In float64 it is then no truth for that dtype."""
    own, wide = (calls_of(reference, constants, each) for each in (dtype, torch.float64))
    return isinstance(own, list) and isinstance(wide, list) and own != wide


def reach_of(reference: Callable[..., Any], arity: int) -> Reach:
    """Which results change with one value. A reference that fails here counts as elementwise."""
    usual = torch.linspace(0.3, 0.9, 30, dtype=torch.float64, device="cpu").view(2, 3, 5)
    lowered, raised, huge = usual.clone(), usual.clone(), usual.clone()
    lowered[0, 0, 0], raised[0, 0, 0], huge[0, 0, 0] = 0.1, 0.95, 1e6
    try:
        with originals_only(), torch.no_grad():
            first, *others = (
                reference(*(x.clone() for _ in range(arity))) for x in (usual, lowered, raised)
            )
            with suppress(Exception):  # It shows a clip by norm, but may be outside the domain.
                others.append(reference(*(huge.clone() for _ in range(arity))))
        if isinstance(first, tuple | list):
            return "several results"
        if first.shape not in (usual.shape, (2, 3, 1), (2, 3)):
            return "other rows"
        changes = [~torch.isclose(first, other, 1e-12, 0, equal_nan=True) for other in others]
        changed = torch.stack(changes).any(0).reshape(6, -1)
    except Exception:
        return "its own"
    if changed[1:].any():
        return "other rows"
    if changed.shape[1] == 1:
        return "its row's one"
    return "its row" if changed[0, 1:].any() else "its own"
