"""Calling a function or a module's forward through Dynamo, while it stays what it was."""

import functools
import inspect
import sys
import threading
import types
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.compiler import is_compiling, is_dynamo_compiling

from autoselect import settings, torch_internals
from autoselect.callers import users_line
from autoselect.model import blocks, pins, places, submodules
from autoselect.model.options import Compiler, Options
from autoselect.model.pins import RegionLabel
from autoselect.model.submodules import Part
from autoselect.selection import reasons, tally
from autoselect.selection.tally import Account, Place
from autoselect.tolerance import Tolerance

if TYPE_CHECKING:
    from autoselect.model.dynamo import Trace

_ours = threading.local()
_OUTSIDE_BLOCKS = (
    Place("code outside the blocks"),
    Account('capture="blocks" leaves out each module that holds a stack of layers'),
)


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
    """A callable under selection. Without `compiles` it only carries a model's pins and parts."""

    def __init__(
        self,
        function: Callable[..., Any],
        options: Options,
        compiles: bool = True,
        pinned: frozenset[RegionLabel] = frozenset(),
    ) -> None:
        self.__wrapped__ = function
        self.options, self.compiles = options, compiles
        self.pin(pinned)
        #: The function's trace under None, and one for each class of part.
        self._traces: dict[type | None, Trace] = {}

    def pin(self, labels: frozenset[RegionLabel]) -> None:
        self.pinned = labels
        self._has_own_rules = bool(labels) or self.options != Options()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            if self._has_own_rules and _under_our_capture():
                return _run_apart(self, args, kwargs)
            return self.__wrapped__(*args, **kwargs)
        return self.run(args, kwargs)

    def steps_aside(self) -> bool:
        return is_compiling() or _being_traced() or settings.current().mode == "off"

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.steps_aside():
            if tally.active:
                self._note_stepping_aside()
            return self.__wrapped__(*args, **kwargs)
        return self._pinned(None, args, kwargs)

    def run_part(self, part: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._pinned(type(part), (part, args, kwargs, None), {})

    def _note_stepping_aside(self) -> None:
        is_off = settings.current().mode == "off"
        reason = reasons.OFF if is_off else "it runs under a tracer, a transform or a dispatch mode"
        name = getattr(self.__wrapped__, "__qualname__", "a decorated function")
        tally.record(Place(name, location=users_line()), Account(reason))

    def _pinned(self, kind: type | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self.pinned:
            return self._through_dynamo(kind, args, kwargs)
        with pins.pinning(self.pinned):
            return self._through_dynamo(kind, args, kwargs)

    def _through_dynamo(
        self, kind: type | None, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if kind is None and not self.compiles:
            if tally.active and self.options.capture == "blocks":
                tally.record(*_OUTSIDE_BLOCKS)
            return self.__wrapped__(*args, **kwargs)
        trace = self.trace(kind)
        _ours.depth = getattr(_ours, "depth", 0) + 1
        try:
            return trace.run(*args, **kwargs)
        finally:
            _ours.depth -= 1
            for failure in trace.failures if tally.active else ():
                tally.record(*failure)

    def trace(self, kind: type | None) -> "Trace":
        if kind not in self._traces:
            with tally.preparing():
                from autoselect.model.dynamo import of_forward, of_function

                function, options = self.__wrapped__, self.options
                self._traces[kind] = of_forward(options) if kind else of_function(function, options)
        return self._traces[kind]


@torch_internals.hidden_from_dynamo
def _run_apart(captured: Captured, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Inlined into an outer capture, it would lose its options and its pins."""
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
        compiler: Compiler | None = None,
        dynamic: bool | None = None,
        capture: str = "whole",
        parts: Sequence[Part] = (),
    ) -> None:
        """Pickles call this, those of earlier releases with the first five arguments."""
        forward = own_forward or types.MethodType(type(module).forward, module)
        super().__init__(forward, Options(tolerance, compiler, dynamic, capture), compiles, pinned)
        self.__name__, self.__doc__ = "forward", forward.__doc__
        self._module, self._own_forward = module, own_forward
        submodules.redirect(self, parts)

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
        state = (self._own_forward, self.options, self.compiles, self.pinned)
        return CapturedForward, _arguments_for(self._module, *state)


def _is_decorated(module: torch.nn.Module) -> bool:
    own = vars(module).get("forward")
    return isinstance(own, CapturedForward) and _is_selecting(own.options, own.compiles)


def _is_selecting(options: Options, compiles: bool) -> bool:
    return compiles or options.capture == "blocks"


def _arguments_for(
    module: torch.nn.Module,
    own_forward: Callable[..., Any] | None,
    options: Options,
    compiles: bool,
    pinned: frozenset[RegionLabel],
) -> tuple[Any, ...]:
    """The parts are listed, because a module that is being unpickled cannot yet be walked."""
    has_parts = _is_selecting(options, compiles)
    parts = submodules.parts_of(module, options.capture, _is_decorated) if has_parts else []
    later = (options.compiler, options.dynamic, options.capture, parts)
    return module, own_forward, options.tolerance, compiles, pinned, *later


def capture_function(function: Callable[..., Any], options: Options) -> Any:
    """A real function, so that it binds as a method and pickles by name."""
    captured = Captured(function, options)

    def call(*args: Any, **kwargs: Any) -> Any:
        return captured(*args, **kwargs)

    # Under a user's torch.compile, too, each function needs a cache of its own.
    code = call.__code__.replace(co_name=places.unique_name())
    # TorchScript reads the wrapped function's source, but looks its names up in the wrapper.
    names = getattr(function, "__globals__", globals())
    selected = types.FunctionType(code, names, closure=call.__closure__)
    functools.update_wrapper(selected, function)
    vars(selected).update(_autoselect=captured, __prepare_scriptable__=lambda: function)
    return selected


def capture_module(
    module: torch.nn.Module, options: Options, compiles: bool = True
) -> CapturedForward:
    own = vars(module).get("forward")
    pinned: frozenset[RegionLabel] = frozenset()
    if isinstance(own, CapturedForward):
        pinned = own.pinned
        own = own._own_forward
    if options.capture == "blocks":
        compiles = blocks.is_block(module)
    if _is_selecting(options, compiles):
        submodules.release(module)
    captured = CapturedForward(*_arguments_for(module, own, options, compiles, pinned))
    vars(module)["forward"] = captured
    return captured


def capture_class(kind: type[torch.nn.Module], options: Options) -> None:
    """Its instances share one trace. Under `blocks`, each is decorated once it has been built."""
    if options.capture == "whole":
        kind.forward = capture_function(kind.forward, options)  # type: ignore[method-assign,unused-ignore]
        return
    build = kind.__init__

    @functools.wraps(build)
    def build_and_capture(self: torch.nn.Module, /, *args: Any, **kwargs: Any) -> None:
        build(self, *args, **kwargs)
        capture_module(self, options)

    kind.__init__ = build_and_capture  # type: ignore[method-assign,assignment]
