"""Calling a function or a module's forward through Dynamo, while it stays what it was."""

import functools
import inspect
import itertools
import sys
import threading
import types
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_compiling, is_dynamo_compiling

from autoselect import settings, torch_internals
from autoselect.model import pins
from autoselect.model.pins import RegionLabel
from autoselect.tolerance import Tolerance

_serial_numbers = itertools.count()
_ours = threading.local()


def _unique_name() -> str:
    """Dynamo keeps its cache, its limit and its shape history by code object and name."""
    return f"selected_{next(_serial_numbers)}"


@torch_internals.as_constant_to_dynamo
def _under_our_capture() -> bool:
    return getattr(_ours, "depth", 0) > 0


def _being_traced() -> bool:
    return bool(
        torch_internals.is_jit_tracing()
        or torch_internals.is_fx_tracing()
        or torch_internals.is_transformed()
        or torch_internals.dispatch_modes()
    )


class Captured:
    """A callable under selection. Without `compiles` it only carries a model's pins."""

    def __init__(
        self,
        function: Callable[..., Any],
        tolerance: str | Tolerance | None,
        compiles: bool = True,
        pinned: frozenset[RegionLabel] = frozenset(),
    ) -> None:
        self.__wrapped__ = function
        self.tolerance, self.compiles = tolerance, compiles
        self.pin(pinned)
        self._compiled: Callable[..., Any] | None = None

    def pin(self, labels: frozenset[RegionLabel]) -> None:
        self.pinned = labels
        self._has_own_rules = bool(labels) or self.tolerance is not None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            if self._has_own_rules and _under_our_capture():
                return _run_apart(self, args, kwargs)
            return self.__wrapped__(*args, **kwargs)
        return self.run(args, kwargs)

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_compiling() or _being_traced() or settings.current().mode == "off":
            return self.__wrapped__(*args, **kwargs)
        if not self.pinned:
            return self._through_dynamo(args, kwargs)
        with pins.pinning(self.pinned):
            return self._through_dynamo(args, kwargs)

    def _through_dynamo(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self.compiles:
            return self.__wrapped__(*args, **kwargs)
        if self._compiled is None:
            from autoselect.model.dynamo import compiled

            self._compiled = compiled(self.__wrapped__, self.tolerance, _unique_name())
        _ours.depth = getattr(_ours, "depth", 0) + 1
        try:
            return self._compiled(*args, **kwargs)
        finally:
            _ours.depth -= 1


@torch_internals.hidden_from_dynamo
def _run_apart(captured: Captured, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Inlined into an outer capture, it would lose its tolerance and its pins."""
    return captured.run(args, kwargs)


class CapturedForward(Captured):
    """A module's `forward`. Unlike a closure, it follows the module into a copy or a pickle."""

    def __init__(
        self,
        module: torch.nn.Module,
        own_forward: Callable[..., Any] | None,
        tolerance: str | Tolerance | None,
        compiles: bool = True,
        pinned: frozenset[RegionLabel] = frozenset(),
    ) -> None:
        forward = own_forward or types.MethodType(type(module).forward, module)
        super().__init__(forward, tolerance, compiles, pinned)
        self.__name__, self.__doc__ = "forward", forward.__doc__
        self._module, self._own_forward = module, own_forward

    def __getattr__(self, name: str) -> Any:
        """torch.export and TorchScript read these from any `forward`."""
        if name not in ("__code__", "__globals__", "__closure__"):
            raise AttributeError(name)
        return getattr(inspect.unwrap(self.__wrapped__), name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """A function to `inspect.getfile` alone, which TorchScript asks and which needs one."""
        caller = sys._getframe(1).f_back
        is_for_source = caller is not None and caller.f_code.co_name == "getfile"
        return types.FunctionType if is_for_source else CapturedForward

    def __reduce__(self) -> tuple[Any, ...]:
        state = (self.tolerance, self.compiles, self.pinned)
        return CapturedForward, (self._module, self._own_forward, *state)


def capture_function(function: Callable[..., Any], tolerance: str | Tolerance | None) -> Any:
    """A real function, so that it binds as a method and pickles by name."""
    captured = Captured(function, tolerance)

    def call(*args: Any, **kwargs: Any) -> Any:
        return captured(*args, **kwargs)

    # Under a user's torch.compile, too, each function needs a cache of its own.
    code = call.__code__.replace(co_name=_unique_name())
    # TorchScript reads the wrapped function's source, but looks its names up in the wrapper.
    names = getattr(function, "__globals__", globals())
    selected = types.FunctionType(code, names, closure=call.__closure__)
    functools.update_wrapper(selected, function)
    vars(selected).update(_autoselect=captured, __prepare_scriptable__=lambda: function)
    return selected


def capture_module(
    module: torch.nn.Module, tolerance: str | Tolerance | None, compiles: bool = True
) -> CapturedForward:
    own = vars(module).get("forward")
    pinned: frozenset[RegionLabel] = frozenset()
    if isinstance(own, CapturedForward):
        pinned = own.pinned
        own = own._own_forward
    vars(module)["forward"] = captured = CapturedForward(module, own, tolerance, compiles, pinned)
    return captured
