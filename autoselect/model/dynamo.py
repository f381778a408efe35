"""Starting Dynamo on a function, under settings that apply to our compilations alone."""

import itertools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from autoselect import torch_internals
from autoselect.model import leftovers, places
from autoselect.model.backend import compile_graph
from autoselect.model.options import Options
from autoselect.model.places import Note
from autoselect.selection import tally

_SETTINGS = {
    # Dynamo gives up silently after 8 compilations of one function: 3 dtypes and a few shapes.
    "recompile_limit": 256,
    "accumulated_recompile_limit": 4096,
    "suppress_errors": True,  # What cannot be captured runs as before.
    "skip_nnmodule_hook_guards": False,  # A hook added after the first call must still run.
    "record_runtime_overhead": False,  # Its profiler marks are a fifth of a call's cost.
}
# Plain autograd already overlaps with DDP's buckets. A compiler's backward pass does not.
_WITHOUT_A_COMPILER = {"optimize_ddp": False}

_backends: dict[object, Callable[..., Any]] = {}


class _UnderOurSettings:
    """Dynamo's frame converter. Patching around every call instead would double its cost."""

    def __init__(self, convert: Any, options: Options, failures: list[Note]) -> None:
        # Copied, not delegated: Dynamo reads them while it is intercepting Python calls.
        vars(self).update(vars(convert))
        self._convert, self._failures = convert, failures
        self._has_compiler = options.compiler is not None
        self._settings = _SETTINGS | ({} if options.compiler else _WITHOUT_A_COMPILER)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._has_compiler and torch.is_grad_enabled():
            # A checkpoint must recompute in the trace that it ran in, though a later one fits too.
            torch_internals.try_oldest_trace_first()
        config = torch_internals.dynamo().config
        known = {name: value for name, value in self._settings.items() if hasattr(config, name)}
        with config.patch(known), tally.preparing(), torch_internals.dynamos_failures() as found:
            converted = self._convert(*args, **kwargs)
        for place, account in itertools.starmap(leftovers.graph_break, found):
            # A place apart from that of the graph's own note, so that the two do not add up.
            place = place._replace(module="")
            if not any((place, account.reason) == (p, a.reason) for p, a in self._failures):
                self._failures.append((place, account))
        return converted


def _backend(options: Options) -> Callable[..., Any]:
    """Dynamo shares a function's traces only between callers with the very same backend."""
    compiler = options.compiler

    def autoselect(module: torch.fx.GraphModule, example_inputs: Any) -> Any:
        chosen = {"tolerance": options.tolerance, "compiler": compiler}
        return compile_graph(module, example_inputs, chosen)

    identity = (options.tolerance, id(compiler) if callable(compiler) else compiler)
    return _backends.setdefault((*identity, options.dynamic), autoselect)


class Trace:
    """A function under Dynamo, through a trampoline with a code object of its own."""

    def __init__(self, trampoline: Callable[..., Any], options: Options) -> None:
        # Dynamo keeps its cache, its limit and its shape history by code object and name.
        code = trampoline.__code__.replace(co_name=places.unique_name())
        self.own = types.FunctionType(code, trampoline.__globals__, closure=trampoline.__closure__)
        #: What Dynamo could not capture.
        self.failures: list[Note] = []
        self.run: Callable[..., Any] = self.own
        if dynamo := torch_internals.dynamo():
            context = dynamo.optimize(_backend(options), dynamic=options.dynamic)
            if hasattr(context, "callback"):  # It has none under TORCHDYNAMO_DISABLE.
                context.callback = _UnderOurSettings(context.callback, options, self.failures)
            self.run = context(self.own)


def of_function(function: Callable[..., Any], options: Options) -> Trace:
    def trampoline(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    return Trace(trampoline, options)


def of_forward(options: Options) -> Trace:
    """For any module of one class. Untraced, it returns `if_untraced` if that is not None."""

    def trampoline(module: Any, args: Any, kwargs: Any, if_untraced: object) -> Any:
        if not is_dynamo_compiling() and if_untraced is not None:
            return if_untraced
        return module.forward(*args, **kwargs)

    return Trace(trampoline, options)
