"""The whole-model check. Errors that each pass the gate can still add up."""

import dataclasses
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from autoselect.backends import DEVICE_TYPES
from autoselect.core import modes
from autoselect.core.errors import AutoselectWarning, InputError
from autoselect.core.torch_internals import is_autocast_on, leaves_of, state_tables
from autoselect.model import capture, pins
from autoselect.model.options import Options
from autoselect.model.outputs import (
    gradients_of,
    leaves_behind,
    on_host,
    tensors_in,
)
from autoselect.model.pins import RegionLabel
from autoselect.model.restoring import module_of
from autoselect.model.snapshot import Snapshot, fresh_copy, widened
from autoselect.precision.models import FLOAT32_LIMIT, Target, gradient_targets, target_in_half
from autoselect.runtime.dispatcher import forget_all_plans

_HALVES = (torch.float16, torch.bfloat16)
_NOTHING_SELECTED = (
    "autoselect: nothing was selected, so verify compared the model with itself. Either it has no "
    "@autoselect and calls no op, or no kernel takes its layouts and dtypes, or torch or the "
    "compiler won every race, or this mode has no decisions for it"
)


@dataclasses.dataclass(frozen=True)
class Verification:
    """`max_error` is the worst relative L2 error of an output or gradient, and `limit` is its own.

    `culprits` are the regions that must go back to the original for the model to pass, each with
    a `formula` and a `location`. After a fix, `ok` and `max_error` describe the fixed model.
    """

    ok: bool
    max_error: float
    limit: float
    culprits: list[RegionLabel] = dataclasses.field(default_factory=list)
    #: Without it, `ok` says nothing of the kernels that training runs.
    has_checked_gradients: bool = False

    def __bool__(self) -> bool:
        return self.ok


class _Trial:
    def __init__(
        self,
        model: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        with_gradients: bool,
    ) -> None:
        self.module = module_of(model)
        self.model, self.inputs, self.with_gradients = model, (args, kwargs), with_gradients
        self.snapshot = Snapshot(self.module)
        with modes.originals_only():
            self.weights = self._weights() if with_gradients else []
            self.targets = self._targets(*self._run())

    @contextmanager
    def _running(self, widen: bool = False) -> Iterator[tuple[list[Tensor], list[Tensor]]]:
        """Gives the outputs, and the inputs that need a gradient."""
        with self.snapshot.restored_afterwards(self.inputs), ExitStack() as stack:
            if self.with_gradients:
                stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.set_grad_enabled(self.with_gradients))
            (args, kwargs), leaves = fresh_copy(self.inputs, self.snapshot.tensors, widen)
            for part in self.module.modules() if widen and self.module is not None else ():
                for table in state_tables(part):
                    table.update({n: widened(x) for n, x in table.items() if x is not None})
            for kind in DEVICE_TYPES if widen else ():
                if hasattr(torch, kind) and torch.is_autocast_enabled(kind):
                    stack.enter_context(torch.autocast(kind, enabled=False))
            if not (outputs := tensors_in(self.model(*args, **kwargs))):
                raise InputError("verify needs a model that returns at least one tensor")
            yield outputs, leaves

    def _weights(self) -> list[Tensor]:
        """The leaves that last from one run to the next. A function may close over them."""
        with self._running() as (outputs, _):
            first = leaves_behind(outputs)
        with self._running() as (outputs, _):
            return [x for identity, x in leaves_behind(outputs).items() if identity in first]

    def _run(self, widen: bool = False) -> tuple[list[Tensor], list[Tensor]]:
        """The outputs and the gradients."""
        with self._running(widen) as (outputs, leaves):
            wanted = [*leaves, *self.weights]
            found = gradients_of(outputs, wanted) if self.with_gradients else []
            return on_host(outputs), on_host(found)

    def _targets(self, outputs: list[Tensor], gradients: list[Tensor]) -> list[Target]:
        involved = [*outputs, *gradients, *self.snapshot.tensors, *leaves_of(self.inputs)]
        halves = [x.dtype for x in involved if isinstance(x, Tensor) and x.dtype in _HALVES]
        halves = halves or (list(_HALVES) if is_autocast_on() else [])
        usual = [*(Target(x, FLOAT32_LIMIT) for x in outputs), *gradient_targets(gradients, halves)]
        if not halves:
            return usual
        try:
            precise = [*chain(*self._run(widen=True))]
        except RuntimeError:  # A function that closes over half weights cannot be widened.
            precise = []
        wide = precise if len(precise) == len(usual) else [None] * len(usual)
        return [target_in_half(*pair, halves) for pair in zip(usual, wide, strict=True)]

    def measure(self, pinned: frozenset[RegionLabel]) -> tuple[Verification, list[RegionLabel]]:
        with pins.pinning(pinned) as in_force, modes.verifying():
            found = [*chain(*self._run())]
        if len(found) != len(self.targets):
            return Verification(False, math.inf, FLOAT32_LIMIT), list(in_force.seen)
        pairs = [(t.error_of(x), t.limit) for x, t in zip(found, self.targets, strict=True)]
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
    model: Callable[..., Any],
    /,
    *inputs: Any,
    fix: bool = False,
    gradients: bool = False,
    **keyword_inputs: Any,
) -> Verification:
    """Run the original and the selected model from the same state, and compare their outputs.

    With `gradients`, the kernels of training run, and the gradients are compared too.

    With `fix`, this model alone goes back to the original in the regions responsible. Weights,
    buffers, inputs, random state and stored decisions are left as they were.

    >>> import torch
    >>> model = autoselect(torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU()))
    >>> verify(model, torch.randn(4, 8)).ok
    True
    """
    trial = _Trial(model, inputs, keyword_inputs, gradients)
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
    return dataclasses.replace(result, culprits=culprits, has_checked_gradients=gradients)
