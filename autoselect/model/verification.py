"""The whole-model check. Errors that each pass the gate can still add up."""

import dataclasses
import math
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from autoselect.backends import DEVICE_TYPES
from autoselect.core import modes
from autoselect.core.errors import AutoselectWarning, InputError
from autoselect.core.torch_internals import is_autocast_on, leaves_of, state_tables
from autoselect.model import capture, pins
from autoselect.model.options import Options
from autoselect.model.pins import RegionLabel
from autoselect.model.snapshot import Snapshot, fresh_copy, widened
from autoselect.precision.models import FLOAT32_LIMIT, relative_error, target_in_half
from autoselect.runtime.dispatcher import forget_all_plans

_HALVES = (torch.float16, torch.bfloat16)
_NOTHING_SELECTED = (
    "autoselect: nothing was selected, so verify compared the model with itself. Either it has no "
    "@autoselect and calls no op, or no kernel takes its layouts and dtypes, or torch or the "
    "compiler won every race, or this mode has no decisions for it"
)


@dataclasses.dataclass(frozen=True)
class Verification:
    """`max_error` is the worst relative L2 error of an output, and `limit` is that output's.

    `culprits` are the regions that must go back to the original for the model to pass, each with
    a `formula` and a `location`. After a fix, `ok` and `max_error` describe the fixed model.
    """

    ok: bool
    max_error: float
    limit: float
    culprits: list[RegionLabel] = dataclasses.field(default_factory=list)

    def __bool__(self) -> bool:
        return self.ok


def _tensors(output: Any) -> list[torch.Tensor]:
    found = []
    for leaf in leaves_of(output):
        if isinstance(leaf, torch.Tensor | float):
            tensor = torch.as_tensor(leaf, dtype=torch.float64) if isinstance(leaf, float) else leaf
            found.append(tensor.detach().to("cpu", copy=True))
        elif dataclasses.is_dataclass(leaf):
            found += _tensors(vars(leaf))
    return found


class _Trial:
    def __init__(
        self, model: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        owner = getattr(model, "__self__", model)
        self.module = owner if isinstance(owner, torch.nn.Module) else None
        self.model, self.inputs = model, (args, kwargs)
        self.snapshot = Snapshot(self.module)
        with modes.originals_only():
            self.original = self._run()
            if not self.original:
                raise InputError("verify needs a model that returns at least one tensor")
            self.targets = self._targets()

    def _run(self, widen: bool = False) -> list[torch.Tensor]:
        args, kwargs = fresh_copy(self.inputs, self.snapshot.tensors, widen)
        with self.snapshot.restored_afterwards(self.inputs), torch.no_grad(), ExitStack() as stack:
            for part in self.module.modules() if widen and self.module is not None else ():
                for table in state_tables(part):
                    table.update({n: widened(x) for n, x in table.items() if x is not None})
            for kind in DEVICE_TYPES if widen else ():
                if hasattr(torch, kind) and torch.is_autocast_enabled(kind):
                    stack.enter_context(torch.autocast(kind, enabled=False))
            return _tensors(self.model(*args, **kwargs))

    def _targets(self) -> list[tuple[torch.Tensor, float]]:
        """What each output is compared with, and how far off it may be."""
        involved = [*self.original, *self.snapshot.tensors, *leaves_of(self.inputs)]
        halves = [x.dtype for x in involved if isinstance(x, torch.Tensor) and x.dtype in _HALVES]
        if not halves and not is_autocast_on():
            return [(output, FLOAT32_LIMIT) for output in self.original]
        try:
            precise = self._run(widen=True)
        except RuntimeError:  # A function that closes over half weights cannot be widened.
            precise = []
        wide = precise if len(precise) == len(self.original) else [None] * len(self.original)
        pairs = zip(self.original, wide, strict=True)
        return [target_in_half(*pair, halves or _HALVES) for pair in pairs]

    def measure(self, pinned: frozenset[RegionLabel]) -> tuple[Verification, list[RegionLabel]]:
        with pins.pinning(pinned) as in_force, modes.verifying():
            outputs = self._run()
        if len(outputs) != len(self.targets):
            return Verification(False, math.inf, FLOAT32_LIMIT), list(in_force.seen)
        pairs = [
            (relative_error(x, t), limit)
            for x, (t, limit) in zip(outputs, self.targets, strict=True)
        ]
        error, limit = max(pairs, key=lambda pair: (pair[0] > pair[1], pair[0]))
        return Verification(error <= limit, error, limit), list(in_force.seen)

    def culprits(self, regions: list[RegionLabel]) -> list[RegionLabel]:
        """Pin the regions that do most harm alone until the model passes, then free what can be."""
        everything = frozenset(regions)
        if not regions or not self.measure(everything)[0].ok:
            return []
        harm = {region: self.measure(everything - {region})[0].max_error for region in regions}
        pinned: list[RegionLabel] = []
        for region in sorted(regions, key=harm.__getitem__, reverse=True):
            pinned.append(region)
            if self.measure(frozenset(pinned))[0].ok:
                break
        for region in pinned[-2::-1]:
            if self.measure(frozenset(pinned) - {region})[0].ok:
                pinned.remove(region)
        return pinned


def _holder_of_pins(model: Any) -> capture.Captured:
    owner = getattr(model, "__self__", model)
    if isinstance(owner, torch.nn.Module) and not hasattr(model, "_autoselect"):
        own = vars(owner).get("forward")
        return (
            own
            if isinstance(own, capture.Captured)
            else capture.capture_module(owner, Options(), compiles=False)
        )
    if not hasattr(model, "_autoselect") or owner is not model:
        raise InputError("fix=True needs a module, or a function decorated with @autoselect")
    return model._autoselect  # type: ignore[no-any-return]


def verify(
    model: Callable[..., Any], /, *inputs: Any, fix: bool = False, **keyword_inputs: Any
) -> Verification:
    """Run the original and the selected model from the same state, and compare their outputs.

    With `fix`, this model alone goes back to the original in the regions responsible. Weights,
    buffers, inputs, random state and stored decisions are left as they were.

    >>> import torch
    >>> model = autoselect(torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU()))
    >>> verify(model, torch.randn(4, 8)).ok
    True
    """
    trial = _Trial(model, inputs, keyword_inputs)
    forget_all_plans()  # So that each kernel is chosen again, and counted.
    kernels_before = modes.kernels_chosen
    result, regions = trial.measure(frozenset())
    if modes.kernels_chosen == kernels_before:
        warnings.warn(_NOTHING_SELECTED, AutoselectWarning, stacklevel=2)
    culprits = [] if result.ok else trial.culprits(regions)
    if fix and culprits:
        result = trial.measure(frozenset(culprits))[0]
        holder = _holder_of_pins(model)
        holder.pin(holder.pinned | frozenset(culprits))
    return dataclasses.replace(result, culprits=culprits)
