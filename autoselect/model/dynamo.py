"""Starting Dynamo on a function, under settings that apply to our compilations alone."""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch

from autoselect import torch_internals
from autoselect.model.backend import compile_graph
from autoselect.tolerance import Tolerance

_SETTINGS = {
    # Dynamo gives up silently after 8 compilations of one function: 3 dtypes and a few shapes.
    "recompile_limit": 256,
    "accumulated_recompile_limit": 4096,
    "suppress_errors": True,  # What cannot be captured runs as before.
    "skip_nnmodule_hook_guards": False,  # A hook added after the first call must still run.
    "optimize_ddp": False,  # Plain autograd already overlaps with DDP's buckets.
    "record_runtime_overhead": False,  # Its profiler marks are a fifth of a call's cost.
}


class _UnderOurSettings:
    """Dynamo's frame converter. Patching around every call instead would double its cost."""

    def __init__(self, convert: Any) -> None:
        # Copied, not delegated: Dynamo reads them while it is intercepting Python calls.
        vars(self).update(vars(convert))
        self._convert = convert

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        config = torch_internals.dynamo().config
        with config.patch({n: value for n, value in _SETTINGS.items() if hasattr(config, n)}):
            return self._convert(*args, **kwargs)


@functools.cache
def _backend(tolerance: str | Tolerance | None) -> Callable[..., Any]:
    def autoselect(module: torch.fx.GraphModule, example_inputs: Any) -> Any:
        return compile_graph(module, example_inputs, {"tolerance": tolerance})

    return autoselect


def compiled(
    function: Callable[..., Any], tolerance: str | Tolerance | None, name: str
) -> Callable[..., Any]:
    """Through a trampoline with a code object of its own, called `name`."""

    def trampoline(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    code = trampoline.__code__.replace(co_name=name)
    own = types.FunctionType(code, trampoline.__globals__, closure=trampoline.__closure__)
    if (dynamo := torch_internals.dynamo()) is None:
        return function
    context = dynamo.optimize(_backend(tolerance))
    if hasattr(context, "callback"):  # It has none under TORCHDYNAMO_DISABLE.
        context.callback = _UnderOurSettings(context.callback)
    return context(own)  # type: ignore[no-any-return]
