"""Starting Dynamo on a function, apart from the user's own compilations."""

import types
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from autoselect.core import torch_internals
from autoselect.model import dynamo_internals, places
from autoselect.model.backend import compile_graph
from autoselect.model.conversion import Converter
from autoselect.model.options import Options
from autoselect.runtime.call_counts import Place

# Dynamo shares a function's traces only between callers with the very same backend and compartment.
_shared: dict[object, tuple[Callable[..., Any], int]] = {}


def _backend_and_compartment(options: Options) -> tuple[Callable[..., Any], int]:
    def autoselect(module: torch.fx.GraphModule, example_inputs: Any) -> Any:
        chosen = {"tolerance": options.tolerance, "compiler": options.compiler}
        return compile_graph(module, example_inputs, chosen)

    return _shared.setdefault(options.identity, (autoselect, dynamo_internals.new_compartment()))


class Trace:
    """A function under Dynamo, through a trampoline with a code object of its own."""

    def __init__(self, trampoline: Callable[..., Any], options: Options, name: str) -> None:
        # Dynamo keeps its cache by code object.
        code = trampoline.__code__.replace(co_name=places.unique_name())
        self.own = types.FunctionType(code, trampoline.__globals__, closure=trampoline.__closure__)
        backend, self.compartment = _backend_and_compartment(options)
        self._traced: Callable[..., Any] = self.own
        self._converter: Converter | None = None
        #: Where Dynamo could not capture, and why.
        self.failures: Counter[tuple[Place, str]] = Counter()
        if dynamo := torch_internals.dynamo():
            with dynamo_internals.keeping_validation():
                context = dynamo.optimize(backend, dynamic=options.dynamic)
            if hasattr(context, "callback"):  # It has none under TORCHDYNAMO_DISABLE.
                context.callback = self._converter = Converter(
                    context.callback, options, code, name
                )
                self.failures = self._converter.failures
                dynamo_internals.use_compartment(context, self.compartment)
            self._traced = context(self.own)

    def run(self, *arguments: Any) -> Any:
        has_raised = True
        try:
            result = self._traced(*arguments)
            has_raised = False
            return result
        finally:
            if self._converter and self._converter.setbacks:
                self._converter.settle(has_raised)


def of_function(function: Callable[..., Any], options: Options, name: str) -> Trace:
    def trampoline(args: Any, kwargs: Any) -> Any:
        return function(*args, **kwargs)

    return Trace(trampoline, options, name)


def of_class_forward(options: Options, name: str) -> Trace:
    """For a decorated module and its shallow copies, whose own `forward` is ours."""

    def trampoline(module: Any, args: Any, kwargs: Any) -> Any:
        return type(module).forward(module, *args, **kwargs)

    return Trace(trampoline, options, name)


def of_part(options: Options, name: str) -> Trace:
    """For any module of one class. Untraced, it returns `if_untraced` if that is not None."""

    def trampoline(module: Any, args: Any, kwargs: Any, if_untraced: object) -> Any:
        if not is_dynamo_compiling() and if_untraced is not None:
            return if_untraced
        return module.forward(*args, **kwargs)

    return Trace(trampoline, options, name)
