"""Reaches a model's parts where its own `forward` does not lead Dynamo to them.

That is an encoder which `generate` calls, a layer under a checkpoint, and every block of
`capture="blocks"`. A part's call is redirected, and its `forward` is left alone: so tracing the
whole model costs no more, and a part that is copied or saved by itself is a plain module.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from autoselect import saved
from autoselect.core import modes, torch_internals
from autoselect.core.calls import is_autograd_watched
from autoselect.model import blocks, copies, places
from autoselect.model.options import Options
from autoselect.model.pins import RegionLabel
from autoselect.model.raising import RunTheOriginal
from autoselect.runtime import call_counts
from autoselect.runtime.call_counts import Place

if TYPE_CHECKING:
    from autoselect.model.dynamo import Trace

# On fewer, a block that is one step takes torch less time than it takes Dynamo to enter.
LEAST_ELEMENTS = 2**15
_PLAIN = (torch.Tensor, bool, int, float, str, type(None))
UNTRACED = object()
_TOO_SMALL = "it is too small to pay for being captured alone"


class Owner(Protocol):
    """The decorated model, as far as its parts need it."""

    options: Options
    pinned: frozenset[RegionLabel]

    def trace(self, kind: type) -> "Trace | None": ...
    def reason_to_step_aside(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None: ...
    def run_trace(self, trace: "Trace", *arguments: Any) -> Any: ...


class Part(NamedTuple):
    path: str
    module: nn.Module
    is_captured: bool
    is_one_step: bool

    def __reduce__(self) -> tuple[Any, ...]:
        return saved.load, ("part", *self)


def _is_plain(value: object) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_plain, value))
    return isinstance(value, _PLAIN)


class Route:
    """From the call of one module into the trace of its class. It does not hold the module."""

    def __init__(self, owner: Owner, path: str, is_one_step: bool) -> None:
        self._owner, self._path, self._is_one_step = owner, path, is_one_step
        self._trace: Trace | None = None
        self._is_block = owner.options.capture == "blocks"
        #: The keyword that last brought an object. Asking about it first keeps a refusal cheap.
        self._object_keyword = ""

    def traced(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """UNTRACED if the module has not run."""
        if self._object_keyword in kwargs and self._has_that_object(kwargs):
            return UNTRACED
        trace, owner = self._trace, self._owner
        try:
            # The way below costs more than a small block gains. A trace's guards ask most of that.
            if trace and not (
                trace.failures or owner.pinned or modes.is_off() or is_autograd_watched()
            ):
                given = (trace.own, trace.compartment, module, args, kwargs)
                if (
                    result := torch_internals.if_traced(*given, otherwise=UNTRACED)
                ) is not UNTRACED:
                    return result
            return self._tracing_if_needed(module, args, kwargs)
        except RunTheOriginal:
            return UNTRACED

    def _tracing_if_needed(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if reason := self._owner.reason_to_step_aside(args, kwargs):
            self.tell_stepping_aside(module, reason)
            return UNTRACED
        if reason := self.obstacle(module, args, kwargs):
            if call_counts.active:
                call_counts.skip(Place(type(module).__name__, module=self._path), reason)
            self._trace = None
            return UNTRACED
        trace = self._owner.trace(type(module))
        self._trace = None if self._is_one_step else trace
        return self._owner.run_trace(trace, module, args, kwargs, None) if trace else UNTRACED

    def tell_stepping_aside(self, module: nn.Module, reason: str) -> None:
        """A decorated model has told it already."""

    def _has_that_object(self, kwargs: dict[str, Any]) -> bool:
        return not (call_counts.active or _is_plain(kwargs[self._object_keyword]))

    def obstacle(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> str | None:
        # Traced apart from their model, hooks lose state that they share with it.
        if torch_internals.has_hooks(module):
            return "it has hooks, so only the modules inside it are captured"
        if torch_internals.overrides_its_call(module):
            return "its class changes how it is called, so only the modules inside it are captured"
        if not self._is_block:
            return None
        self._object_keyword = next((name for name in kwargs if not _is_plain(kwargs[name])), "")
        if self._object_keyword or not _is_plain(args):
            return "it is given an object, such as a cache, which would need a trace for each layer"
        sizes = (x.numel() for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor))
        return _TOO_SMALL if self._is_one_step and max(sizes, default=0) < LEAST_ELEMENTS else None


class Entry(Route, copies.Bound):
    """Called in the place of a module's hooks and `forward`."""

    def __init__(self, owner: Owner, part: Part) -> None:
        super().__init__(owner, part.path, part.is_one_step)
        self._module = part.module
        self._as_before: Callable[..., Any] = torch_internals.own_call(part.module)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return self._as_before(*args, **kwargs)
        is_watched, module = torch_internals.is_dynamo_watching(), self._module
        if (twin := copies.unnoticed_twin(module)) is not None:
            return copies.separate(twin)(*args, **kwargs)
        result = UNTRACED if is_watched else self.traced(module, args, kwargs)
        return self._as_before(*args, **kwargs) if result is UNTRACED else result

    def move_to(self, twin: nn.Module) -> None:
        torch_internals.redirect_call(twin, None)

    def __reduce__(self) -> tuple[Any, ...]:
        """As None, for a module whose own `__getstate__` does not drop it."""
        return type(None), ()


def parts_of(
    model: nn.Module, capture: str, is_decorated: Callable[[nn.Module], bool]
) -> list[Part]:
    """Its modules, except those that are decorated or compiled by themselves, and theirs."""
    is_worth_it = blocks.is_block if capture == "blocks" else blocks.may_hold_a_region
    parts, foreign = [], list[str]()
    for path, module in list(model.named_modules())[1:]:
        redirected = torch_internals.redirected_call(module)
        is_compiled = not isinstance(redirected, Entry | None) or hasattr(module, "_orig_mod")
        if is_decorated(module) or is_compiled or isinstance(module, torch.jit.ScriptModule):
            foreign.append(f"{path}.")
        if not f"{path}.".startswith(tuple(foreign)):
            parts.append(Part(path, module, is_worth_it(module), blocks.is_one_step(module)))
    return parts


def redirect(owner: Owner, parts: Sequence[Part]) -> None:
    if parts:
        torch_internals.inline_only(Entry.__call__)
    for part in parts:
        places.remember(part.module, part.path)
        if part.is_captured:
            copies.watch(part.module)
        torch_internals.redirect_call(part.module, Entry(owner, part) if part.is_captured else None)


def release(module: nn.Module) -> None:
    """Before a part is decorated by itself."""
    if isinstance(torch_internals.redirected_call(module), Entry):
        torch_internals.redirect_call(module, None)
