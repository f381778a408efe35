"""Calling a function or a module's forward through Dynamo, while it stays what it was."""

import functools
import inspect
import sys
import threading
import types
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

import torch
from torch.compiler import is_dynamo_compiling

from autoselect import saved
from autoselect.core import modes, torch_internals
from autoselect.core.callers import users_line
from autoselect.core.calls import is_autograd_watched
from autoselect.core.tolerance import Tolerance
from autoselect.model import blocks, copies, pins, places, submodules
from autoselect.model.options import Compiler, Options
from autoselect.model.pins import RegionLabel
from autoselect.model.raising import RunTheOriginal
from autoselect.model.submodules import Part
from autoselect.runtime import call_counts, forks, reasons
from autoselect.runtime.call_counts import Place

if TYPE_CHECKING:
    from autoselect.model.dynamo import Trace

_ours = threading.local()
_OUTSIDE_BLOCKS = (
    Place("code outside the blocks"),
    'capture="blocks" leaves out each module that holds a stack of layers',
)


@torch_internals.as_constant_to_dynamo
def _under_our_capture() -> bool:
    return getattr(_ours, "depth", 0) > 0


def _being_traced() -> bool:
    return bool(
        torch_internals.is_inside_a_compiler()
        or torch_internals.is_jit_tracing()
        or torch_internals.is_fx_tracing()
        or torch_internals.is_transformed()
        or torch_internals.dispatch_modes()
    )


def _is_special(x: object) -> bool:
    """A tensor whose memory is not simply its values. No kernel takes one, and few traces do."""
    if type(x) not in (torch.Tensor, torch.nn.Parameter) or not isinstance(x, torch.Tensor):
        return isinstance(x, torch.Tensor)
    is_dense = x.layout is torch.strided and not (x.is_nested or x.is_quantized or x.is_meta)
    return not is_dense or x.is_neg() or x.is_conj()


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
        #: The module, if the function is the `forward` of its class.
        self._leading_arguments: tuple[torch.nn.Module, ...] = ()

    def pin(self, labels: frozenset[RegionLabel]) -> None:
        self.pinned = labels
        self._has_own_rules = bool(labels) or self.options != Options()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # Watched but not traced, this frame is one that an outer compilation has given up.
        if is_dynamo_compiling() or torch_internals.is_dynamo_watching():
            if self._has_own_rules and _under_our_capture():
                return _run_apart(self, args, kwargs)
            return self.original(args, kwargs)
        return self.run(args, kwargs)

    def original(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.__wrapped__(*args, **kwargs)

    def reason_to_step_aside(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
        if modes.is_off():
            return reasons.OFF
        if _being_traced():
            return "it runs under a tracer, a transform or a dispatch mode"
        if any(map(_is_special, (*args, *kwargs.values()))):
            return "it is given a nested, sparse, quantised, meta or negated tensor, or a subclass"
        # Without a compiler a graph saves what eager saves, so there each region looks at hooks.
        is_affected = self.options.compiler is not None or torch.is_anomaly_enabled()
        if is_affected and torch.is_grad_enabled() and is_autograd_watched():
            return reasons.WATCHED
        return None

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        mode: AbstractContextManager[object] = nullcontext()
        if reason := self.reason_to_step_aside(args, kwargs):
            if call_counts.active:
                call_counts.skip(Place(self._name(), location=users_line()), reason)
        elif not self.compiles:
            if call_counts.active and self.options.capture == "blocks":
                call_counts.skip(*_OUTSIDE_BLOCKS)
        elif trace := self.trace(None):
            try:
                return self.run_trace(trace, *self._leading_arguments, args, kwargs)
            except RunTheOriginal:
                mode = modes.originals_only()
        with mode, pins.pinning(self.pinned) if self.pinned else nullcontext():
            return self.original(args, kwargs)

    def run_trace(self, trace: "Trace", *arguments: Any) -> Any:
        _ours.depth = getattr(_ours, "depth", 0) + 1
        try:
            if not self.pinned:
                return trace.run(*arguments)
            with pins.pinning(self.pinned):
                return trace.run(*arguments)
        finally:
            _ours.depth -= 1
            for place, reason in list(trace.failures) if call_counts.active else ():
                call_counts.skip(place, reason)

    def _name(self) -> str:
        return str(getattr(self.__wrapped__, "__qualname__", "a decorated function"))

    def trace(self, kind: type | None) -> "Trace | None":
        """None in a forked child that cannot start tracing."""
        if kind not in self._traces and not forks.is_stranded():
            with forks.preparing():
                self._traces.setdefault(kind, self._new_trace(kind))
        return self._traces.get(kind)

    def _new_trace(self, kind: type | None) -> "Trace":
        from autoselect.model import dynamo

        if kind is not None:
            return dynamo.of_part(self.options, f"{kind.__qualname__}.forward")
        if self._leading_arguments:
            return dynamo.of_class_forward(self.options, self._name())
        return dynamo.of_function(self.__wrapped__, self.options, self._name())


@torch_internals.hidden_from_dynamo
def _run_apart(captured: Captured, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Inlined into an outer capture, it would lose its options and its pins."""
    return captured.run(args, kwargs)


class CapturedForward(Captured, copies.Bound):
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
        self._leading_arguments = () if own_forward else (module,)
        copies.watch(module)
        submodules.redirect(self, parts)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling() and (twin := copies.unnoticed_twin(self._module)) is not None:
            return copies.separate(twin).forward(*args, **kwargs)
        return Captured.__call__(self, *args, **kwargs)

    def original(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._own_forward is not None:
            return self._own_forward(*args, **kwargs)
        # Looked up now, since the class or its `forward` may have been replaced.
        return type(self._module).forward(self._module, *args, **kwargs)

    def move_to(self, twin: torch.nn.Module) -> None:
        state = (self._own_forward, None, self.compiles, self.pinned)
        vars(twin)["forward"] = moved = CapturedForward(twin, *state)
        # `DataParallel` makes new replicas for each call, so they share the traces.
        moved.options, moved._traces = self.options, self._traces
        moved.pin(self.pinned)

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
        return saved.load, ("forward", *_arguments_for(self._module, *state))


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

    vars(build_and_capture).update(_autoselect=Captured(build, options, compiles=False))
    kind.__init__ = build_and_capture  # type: ignore[method-assign,assignment]
