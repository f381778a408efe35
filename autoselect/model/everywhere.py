"""Selection in every module that a program calls. No module is changed, so each saves as before.

The outermost module that can be captured is. Where one cannot be, those that it calls have a turn.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.data import get_worker_info
from torch.utils.weak import WeakIdKeyDictionary

from autoselect.core import torch_internals
from autoselect.model import blocks, places, restoring
from autoselect.model.capture import Captured
from autoselect.model.options import Options
from autoselect.model.submodules import LEAST_ELEMENTS, TOO_SMALL, UNTRACED, Route
from autoselect.runtime import call_counts
from autoselect.runtime.call_counts import Place

# They compile their models themselves, and capture them into graphs.
_SERVERS = ("vllm", "vllm_ascend", "sglang")
_COMPILED = "the program compiles it itself"


class _RouteOfAnyModule(Route):
    """Nobody has chosen this module. It may be a loss, or a transform of images."""

    def obstacle(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> str | None:
        sizes = [x.numel() for x in torch_internals.leaves_of((args, kwargs)) if torch.is_tensor(x)]
        if not sizes:
            return "it is given no tensor, so only the modules inside it are captured"
        if self._is_one_step and max(sizes) < LEAST_ELEMENTS:
            return TOO_SMALL
        return super().obstacle(module, args, kwargs)


def _is_compiled(module: nn.Module) -> bool:
    """By `torch.compile`, TorchScript or a server."""
    is_served = type(module).__module__.partition(".")[0] in _SERVERS
    if is_served or isinstance(module, torch.jit.ScriptModule | torch.fx.GraphModule):
        return True
    parts = (module, vars(module).get("forward"), torch_internals.redirected_call(module))
    return any(map(torch_internals.is_compiled, parts))


def _is_a_wrapper(module: nn.Module) -> bool:
    """Such as DistributedDataParallel, whose own work is none of ours."""
    return type(module).__module__.startswith(("torch.nn.parallel", "torch.distributed"))


class Everywhere:
    def __init__(self, options: Options, torchs_call: Callable[..., Any]) -> None:
        self._owner, self._torchs_call = Captured(torchs_call, options, compiles=False), torchs_call
        self._is_worth_it = (
            blocks.is_block if options.capture == "blocks" else blocks.may_hold_a_region
        )
        #: A module's route, or why it is left alone, or None if there is nothing to tell.
        self._routes = WeakIdKeyDictionary()

    def _route_for(self, module: nn.Module) -> Route | str | None:
        if get_worker_info() is not None:  # A DataLoader starts them anew for each epoch.
            return None
        if places.path_of(module) is None:
            for path, part in module.named_modules(prefix=type(module).__name__):
                places.remember(part, path)
        if (is_compiled := _is_compiled(module)) or restoring.is_decorated(module.forward):
            # For good, since a checkpoint calls them again from outside it.
            self._routes.update((part, None) for part in module.modules())
            return _COMPILED if is_compiled else None
        if _is_a_wrapper(module) or not self._is_worth_it(module):
            return None
        is_small = blocks.is_one_step(module) or next(module.parameters(), None) is None
        return _RouteOfAnyModule(self._owner, places.path_of(module) or "", is_small)

    def call(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        route = self._routes.get(module, UNTRACED)
        if route is UNTRACED:
            route = self._routes[module] = self._route_for(module)
        if isinstance(route, str):
            call_counts.skip(Place(type(module).__name__), route)
        # The program may have compiled it since.
        is_ours = isinstance(route, Route) and torch_internals.redirected_call(module) is None
        result = route.traced(module, args, kwargs) if is_ours else UNTRACED
        return self._torchs_call(module, *args, **kwargs) if result is UNTRACED else result
