"""Recognising a call that already has a plan."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from autoselect.native import extension
from autoselect.selection import tally, usage
from autoselect.torch_internals import (
    dispatch_modes,
    forward_level,
    has_function_modes,
    is_autocast_on,
    is_deterministic,
    is_jit_tracing,
    is_transformed,
    pre_dispatch_modes,
    saved_tensor_hooks,
    tensor_guard,
)

Function = Callable[..., Tensor]

MAX_PLANS = 4096
# Shortcuts for one element count are tried in turn, so more would not be short.
MAX_SHORTCUTS_IN_BUCKET = 8

_threads = torch.get_num_threads
_grad_enabled = torch.is_grad_enabled
_HAS_NAMES = hasattr(Tensor, "has_names")  # Later versions of torch have no named tensors.
# Their saved-tensor hooks give back what they were given.
_LOSSLESS_HOOKS = ("torch.utils.checkpoint", "torch.autograd.graph", "autoselect.")


def is_intercepted() -> bool:
    """Whether a tracer, a transform or a dispatch mode must see torch's own ops."""
    if dispatch_modes() or is_transformed() or is_jit_tracing() or forward_level() >= 0:
        return True
    return bool(has_function_modes() and pre_dispatch_modes())


def is_autograd_watched() -> bool:
    """Whether the user looks at autograd's single steps, which a kernel does not have.

    Anomaly detection names them, and a hook may round what they save. Under a checkpoint, anomaly
    detection does not count: it may be on in only one of two passes that must run the same code.
    """
    if (hooks := saved_tensor_hooks()) is None:
        return torch.is_anomaly_enabled()
    return not str(getattr(hooks[0], "__module__", "")).startswith(_LOSSLESS_HOOKS)


def signature(operands: Sequence[Any]) -> tuple[Any, ...] | None:
    """Equal for calls that can share a plan. None where only torch knows what to do.

    That is where calls are intercepted, and for any tensor whose memory is not simply its values.
    The last part says whether a gradient is needed.
    """
    if is_intercepted() or usage.wants_originals.get():
        return None
    parts: list[Any] = [_threads(), is_autocast_on(), is_deterministic()]
    needs_grad = False
    for x in operands:
        kind = type(x)
        if kind is Tensor or kind is Parameter:
            try:
                if x.is_neg() or not x.data_ptr() or (_HAS_NAMES and x.has_names()):
                    return None
                parts += (x.shape, x.stride(), x.dtype, x.device)
            except RuntimeError:  # Sparse, nested and mkldnn tensors.
                return None
            needs_grad = needs_grad or x.requires_grad
            parts.append(x.requires_grad)
        elif kind is float or kind is int:
            parts.append(kind)
        else:
            return None
    training = needs_grad and _grad_enabled()
    return None if training and is_autograd_watched() else (*parts, training)


class Shortcut(NamedTuple):
    """warm_path.c reads the fields by position. A mode is a function, and what it must return."""

    plan: Function
    guard: Callable[..., bool]
    modes: tuple[tuple[Callable[[], object], object], ...]


_all_plans: "weakref.WeakSet[Plans]" = weakref.WeakSet()


def forget_shortcuts() -> None:
    """So that every call passes through Python, where it can be counted."""
    for plans in list(_all_plans):
        plans.shortcuts.clear()


class Plans:
    """Plans by signature. A call that comes twice also gets a shortcut, which native code finds."""

    def __init__(self, incumbent: Function | None = None) -> None:
        self._incumbent = incumbent
        self._by_signature: dict[tuple[Any, ...], Function] = {}
        #: By the first operand's element count. Ops hold this very dict.
        self.shortcuts: dict[int, tuple[Shortcut, ...]] = {}
        _all_plans.add(self)

    def clear(self) -> None:
        self._by_signature.clear()
        self.shortcuts.clear()

    def find(
        self, operands: tuple[Any, ...], make: Callable[[Sequence[Any], bool], Function | None]
    ) -> Function | None:
        """`make` is given a new kind of call, and whether it needs a gradient."""
        native = extension.module
        plan: Function | None = native.find(self.shortcuts, operands) if native else None
        if plan is not None or (call := signature(operands)) is None:
            return plan
        if (plan := self._by_signature.get(call)) is not None:
            if native and not tally.is_listening():
                self._add_shortcut(operands, plan)
        elif (plan := make(operands, call[-1])) is not None:
            if len(self._by_signature) >= MAX_PLANS:
                self.clear()
            self._by_signature[call] = plan
        return plan

    def _add_shortcut(self, operands: tuple[Any, ...], plan: Function) -> None:
        # A guard takes only distinct tensors.
        if not operands or len({id(x) for x in operands if isinstance(x, Tensor)}) < len(operands):
            return
        bucket = self.shortcuts.get(count := operands[0].numel(), ())
        if len(bucket) >= MAX_SHORTCUTS_IN_BUCKET:
            return
        readers: list[Callable[[], object]] = [_threads, is_deterministic]
        if any(x.requires_grad for x in operands):
            if saved_tensor_hooks():  # A checkpoint has new hooks for each call.
                return
            readers += [_grad_enabled, torch.is_anomaly_enabled, saved_tensor_hooks]
        if plan is not self._incumbent:  # Torch itself honours modes and tangents.
            readers += [dispatch_modes, forward_level, usage.wants_originals.get]
        modes = tuple((read, read()) for read in readers)
        self.shortcuts[count] = (*bucket, Shortcut(plan, tensor_guard(*operands), modes))


@extension.intercepted
class AsDispatched:
    """A plan that is found anew for each call, as an op's is, so the race times that too."""

    def __init__(self, plan: Function, is_incumbent: bool = False) -> None:
        self._plan, self._plans = plan, Plans(plan if is_incumbent else None)
        self._shortcuts = self._plans.shortcuts

    def __call__(self, *operands: Any) -> Tensor:
        return (self._plans.find(operands, lambda *_: self._plan) or self._plan)(*operands)
