"""Selection in every module that a program calls. No module is changed, so each saves as before.

The outermost module that can be captured is. Where one cannot be, those that it calls have a turn.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.data import get_worker_info

from autoselect.core import torch_internals
from autoselect.core.errors import summary
from autoselect.model import blocks, places, restoring
from autoselect.model.capture import Captured
from autoselect.model.options import Options
from autoselect.model.submodules import LEAST_ELEMENTS, UNTRACED, Route
from autoselect.runtime import call_counts
from autoselect.runtime.call_counts import Place

# With fewer, and small inputs too, entering Dynamo would be much of a call's time.
LEAST_WEIGHTS = 2**20
# They compile their models themselves, and capture them into graphs.
_SERVERS = ("vllm", "vllm_ascend", "sglang")
_TOO_SMALL = "its inputs and weights are too small to pay for capture; its parts are asked in turn"
_COMPILED = "the program compiles it itself"
_HOLDS_COMPILED = "the program compiles a part of it, so only its other modules are captured"
_PATCHED = "the program has replaced nn.Module.__call__, which a trace would skip"


def _are_small(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Quickly, so only for a call on plain tensors."""
    for x in args:
        if type(x) is not torch.Tensor or x.numel() >= LEAST_ELEMENTS:
            return False
    return not kwargs


class _RouteOfAnyModule(Route):
    """Nobody has chosen this module. It may be a loss, or a transform of images."""

    def __init__(self, owner: Captured, module: nn.Module) -> None:
        weights = sum(
            x.numel() for x in nn.Module.parameters(module) if not nn.parameter.is_lazy(x)
        )
        self.needs_large_inputs = weights < LEAST_WEIGHTS
        super().__init__(owner, path := places.path_of(module) or "", self.needs_large_inputs)
        self.place = Place(type(module).__name__, module=path)

    def tell_stepping_aside(self, module: nn.Module, reason: str) -> None:
        call_counts.skip(self.place, reason)

    def obstacle(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> str | None:
        sizes = [x.numel() for x in torch_internals.leaves_of((args, kwargs)) if torch.is_tensor(x)]
        if not sizes:
            return "it is given no tensor, so only the modules inside it are captured"
        if self.needs_large_inputs and max(sizes) < LEAST_ELEMENTS:
            return _TOO_SMALL
        return super().obstacle(module, args, kwargs)


def _is_compiled(module: nn.Module) -> bool:
    """By `torch.compile`, TorchScript or a server."""
    is_served = type(module).__module__.partition(".")[0] in _SERVERS
    if is_served or isinstance(module, torch.jit.ScriptModule | torch.fx.GraphModule):
        return True
    calls = (module.forward, torch_internals.redirected_call(module))
    return "_orig_mod" in dict(module.named_children()) or any(
        map(torch_internals.is_compiled, calls)
    )


def _is_a_wrapper(module: nn.Module) -> bool:
    """Such as DistributedDataParallel, whose own work is none of ours."""
    return type(module).__module__.startswith(("torch.nn.parallel", "torch.distributed"))


class Everywhere:
    def __init__(
        self, options: Options, torchs_call: Callable[..., Any], our_call: Callable[..., Any]
    ) -> None:
        """`our_call` has taken the place of `torchs_call`, as `nn.Module.__call__`."""
        self._options, self._torchs_call, self._our_call = options, torchs_call, our_call
        is_by_blocks = options.capture == "blocks"
        self._is_worth_it = blocks.is_block if is_by_blocks else blocks.may_hold_a_region
        #: By the classes inside a module, so that one `nn.Sequential` is not taken for another.
        self._owners: dict[frozenset[type], Captured] = {}
        #: By a module's id: its route, or why it is left alone, or None with nothing to tell.
        self._routes: dict[int, _RouteOfAnyModule | str | None] = {}

    def _remember(self, module: nn.Module, route: _RouteOfAnyModule | str | None) -> None:
        if id(module) not in self._routes:
            weakref.finalize(module, self._routes.pop, id(module), None).atexit = False
        self._routes[id(module)] = route

    def _route_for(self, module: nn.Module) -> _RouteOfAnyModule | str | None:
        if get_worker_info() is not None:  # A DataLoader starts them anew for each epoch.
            return None
        parts = dict(module.named_modules(prefix=type(module).__name__))
        for path, part in parts.items() if places.path_of(module) is None else ():
            places.remember(part, path)
        if (is_compiled := _is_compiled(module)) or restoring.is_decorated(module.forward):
            for part in parts.values():  # For good, as a checkpoint calls them from outside it.
                self._remember(part, None)
            return _COMPILED if is_compiled else None
        if any(map(_is_compiled, parts.values())):
            return _HOLDS_COMPILED
        if _is_a_wrapper(module) or not self._is_worth_it(module):
            return None
        owner = Captured(self._torchs_call, self._options, compiles=False)
        owner = self._owners.setdefault(frozenset(map(type, parts.values())), owner)
        return _RouteOfAnyModule(owner, module)

    def _known_route(self, module: nn.Module) -> _RouteOfAnyModule | str | None:
        if id(module) not in self._routes:
            try:
                self._remember(module, self._route_for(module))
            except Exception as error:  # As where it has a `parameters` of its own.
                self._remember(module, f"looking into it gave {summary(error)}")
        return self._routes[id(module)]

    def call(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if torch_internals.is_jit_tracing():  # It would record even a question about a size.
            return self._torchs_call(module, *args, **kwargs)
        is_small, result = _are_small(args, kwargs), UNTRACED
        if is_small and not torch_internals.has_children(module):  # The commonest call of all.
            return self._torchs_call(module, *args, **kwargs)
        route = self._known_route(module)
        if isinstance(route, str):
            call_counts.skip(Place(type(module).__name__), route)
        elif route is None or torch_internals.redirected_call(module):  # It may be compiled since.
            pass
        elif is_small and route.needs_large_inputs:
            call_counts.skip(route.place, _TOO_SMALL)
        elif nn.Module.__call__ is not self._our_call:
            call_counts.skip(route.place, _PATCHED)
        else:
            result = route.traced(module, args, kwargs)
        return self._torchs_call(module, *args, **kwargs) if result is UNTRACED else result
