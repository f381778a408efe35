"""Answers Dynamo when a frame has no trace that fits.

Left alone, Dynamo gives up a function for good at its first failure. Here a failure holds only for
calls like the one that failed, and not even for those if that call raises.
"""

import copy
import functools
import itertools
import sys
import threading
import types
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from autoselect.core import torch_internals
from autoselect.core.errors import summary, warn_once
from autoselect.model import break_internals, dynamo_internals, raising, skipped
from autoselect.model.options import Options
from autoselect.runtime import forks
from autoselect.runtime.call_counts import Place

# Of one function. At 256, whoever made them, `torch.compile` too would stop tracing it.
MAX_TRACES = 200
# A discarded trace still counts towards that 256, so a user's function keeps any further ones.
MAX_DISCARDED = 16
# After this many, a module's integer that varies, such as a step counter, becomes a symbol. Until
# then it is a constant, as a region needs its axis to be.
TRACES_WITH_FIXED_INTEGERS = 8
_MAX_ITEMS = 8

_SETTINGS = {
    "recompile_limit": sys.maxsize,  # MAX_TRACES takes the place of both.
    "accumulated_recompile_limit": sys.maxsize,
    "suppress_errors": False,  # Dynamo would log pages. They are caught here.
    "skip_nnmodule_hook_guards": False,  # A hook added after the first call must still run.
    "skip_tensor_guards_with_matching_dict_tags": False,  # `to` changes a weight in place.
    "skip_guards_on_constant_func_defaults": False,
    "rewrite_assert_with_torch_assert": False,  # It would raise RuntimeError.
    "trace_numpy": False,  # It would compute in float32.
    "invalidate_compile_context_weakrefs": True,  # They would make `swap_tensors` raise.
    "record_runtime_overhead": False,  # Its profiler marks are a fifth of a call's cost.
    "automatic_dynamic_local_pgo": False,  # Our size history must not replace a stored one.
    "automatic_dynamic_remote_pgo": False,
}
# Plain autograd already overlaps with DDP's buckets. A compiler's backward pass does not.
_WITHOUT_A_COMPILER = {"optimize_ddp": False}


@dataclass
class _History:
    """Of one function's code. Dynamo holds it, so `torch.compiler.reset` drops it."""

    frame_state: dict[str, Any] = field(default_factory=dict)
    sizes: dict[Any, Any] = field(default_factory=dynamo_internals.new_size_history)
    #: What Dynamo is told for each kind of call that could not be traced.
    failed: dict[object, Any] = field(default_factory=dict)
    #: The guards of the traces that were made with gradients on, for each compartment.
    training: dict[object, list[Any]] = field(default_factory=dict)
    attempts: int = 0
    discarded: int = 0


class _Setback(NamedTuple):
    """A failure or a graph break, in a call that has not ended yet."""

    undo: Callable[[], None]
    warning: str | None
    #: Whether its cause is gone once the call has ended.
    is_passing: bool


def _kind_of(value: object, largest: int, depth: int = 2) -> object:
    """What most often decides whether code can be traced. Sizes count only up to `largest`."""
    if isinstance(value, torch.Tensor):
        sizes = None if value.is_nested else tuple(min(size, largest) for size in value.shape)
        return type(value), value.layout, value.dtype, value.device, sizes
    if isinstance(value, torch.nn.Module):
        return type(value), vars(value).get("training")
    if depth and type(value) in (tuple, list, dict):
        items: Any = value.values() if isinstance(value, dict) else value
        first = itertools.islice(items, _MAX_ITEMS)
        return tuple(_kind_of(item, largest, depth - 1) for item in first)
    return value if type(value) is bool else type(value)


def _line_of(code: types.CodeType) -> str:
    return f"{code.co_filename}:{code.co_firstlineno}"


class Converter:
    """Wraps Dynamo's frame converter. Changing settings around every call would double its cost."""

    def __init__(self, convert: Any, options: Options, entry: types.CodeType, name: str) -> None:
        """`entry` is the trampoline through which the function called `name` is entered."""
        # Copied, not delegated: Dynamo reads them while it is intercepting Python calls.
        vars(self).update(vars(convert))
        self._convert, self._options, self._entry, self._name = convert, options, entry, name
        self._settings = _SETTINGS | ({} if options.compiler else _WITHOUT_A_COMPILER)
        self._has_stopped = False
        #: Where Dynamo could not capture, and why.
        self.failures: Counter[tuple[Place, str]] = Counter()
        #: By thread.
        self.setbacks: dict[int, list[_Setback]] = {}

    def __call__(self, frame: Any, cache_entry: Any, frame_state: dict[str, Any]) -> Any:
        history = frame_state.get("autoselect")
        if history is None and dynamo_internals.is_never_traced(frame):
            return self._convert(frame, cache_entry, frame_state)
        history = history or frame_state.setdefault("autoselect", _History())
        for exact in (False, True):
            if (kind := self._kind_of_call(frame, exact)) in history.failed:
                return history.failed[kind]
        if self._is_at_limit(frame.f_code, history) or forks.is_stranded():
            return dynamo_internals.for_this_call_only()
        return self._attempt(frame, cache_entry, history)

    def _kind_of_call(self, frame: Any, exact: bool) -> object:
        with torch_internals.without_function_modes():
            largest = sys.maxsize if exact else 2
            arguments = tuple(_kind_of(value, largest) for value in frame.f_locals.values())
        return self._options.identity, torch.is_grad_enabled(), arguments, exact

    def _is_at_limit(self, code: types.CodeType, history: _History) -> bool:
        is_at_limit = history.attempts >= MAX_TRACES
        if code is self._entry:  # Or the function that it calls would start a count of its own.
            self._has_stopped = is_at_limit
        if is_at_limit:
            name = self._name if code is self._entry else f"{code.co_name} at {_line_of(code)}"
            cause = f"it has been traced {MAX_TRACES} times; dynamic=True may help"
            warn_once(
                f"traces {self._name}", f"new kinds of call run {name} unchanged, because {cause}"
            )
        return is_at_limit or self._has_stopped

    def _attempt(self, frame: Any, cache_entry: Any, history: _History) -> Any:
        is_entry, has_compiler = frame.f_code is self._entry, self._options.compiler is not None
        outcome, failure, warning = None, None, None
        is_retraced_often = history.attempts >= TRACES_WITH_FIXED_INTEGERS
        settings = self._settings | {"allow_unspec_int_on_nn_module": is_retraced_often}
        with forks.preparing(), torch_internals.compile_lock():
            sizes = copy.deepcopy(history.sizes)
            with (
                dynamo_internals.adapted(settings, history.sizes, has_compiler),
                raising.tracing(is_entry) as effects,
                dynamo_internals.observing(effects.see) as classes,
                dynamo_internals.dynamos_failures() as found,
            ):
                try:
                    outcome = self._convert(frame, cache_entry, history.frame_state)
                except Exception as error:
                    failure = getattr(error, "inner_exception", error)
        if outcome and not dynamo_internals.has_attempted(history.frame_state):
            return outcome
        is_a_bad_call = dynamo_internals.is_an_ops_own_error(failure)
        if isinstance(failure, raising.LeftToPython):
            found = [(failure.location or _line_of(frame.f_code), str(failure))]
        elif failure is not None and not is_a_bad_call:
            warning = f"part of {self._name} runs unchanged, as tracing gave {summary(failure)}"
        kind = self._kind_of_call(frame, exact=is_a_bad_call)
        history.attempts += 1
        guards = outcome.guarded_code.guard_manager if outcome and outcome.guarded_code else None
        if guards is None:
            outcome = history.failed[kind] = dynamo_internals.for_this_call_only(outcome)
        else:
            self._strengthen(guards, history, classes, frame.f_locals)
        notes = Counter(
            # A place apart from that of the graph's own note, so that the two do not add up.
            (place._replace(module=""), reason)
            for place, reason in itertools.starmap(skipped.graph_break, found)
        )
        self.failures += notes
        if guards is None or (notes and (is_entry or history.discarded < MAX_DISCARDED)):
            undo = functools.partial(self._undo, history, kind, guards, sizes, notes)
            is_passing = any(break_internals.LAZY in cause for _, cause in found)
            setback = _Setback(undo, warning, is_passing)
            self.setbacks.setdefault(threading.get_ident(), []).append(setback)
        return outcome

    def _strengthen(
        self, guards: Any, history: _History, classes: set[type], arguments: dict[str, Any]
    ) -> None:
        given = {name: x for name, x in arguments.items() if isinstance(x, torch.nn.Module)}
        for name, module in given.items():
            dynamo_internals.guard_own_forward(guards, name, module)
        dynamo_internals.guard_global_hooks(guards)
        dynamo_internals.guard_forwards(guards, classes.union(map(type, given.values())))
        if torch.is_grad_enabled():
            # A checkpoint must recompute in the trace that it ran in, though a later one fits too.
            older = history.training.setdefault(self._options.identity, [])
            older[:] = [each for each in older if each.cache_entry]
            if older:
                dynamo_internals.defer_to(guards, tuple(older))
            older.append(guards)

    def _undo(
        self,
        history: _History,
        kind: object,
        guards: Any,
        sizes: dict[Any, Any],
        notes: Counter[tuple[Place, str]],
    ) -> None:
        if guards is None:
            history.failed.pop(kind, None)
        else:  # A trace that ends at a graph break also takes the good calls that would not break.
            dynamo_internals.discard(guards)
            history.discarded += 1
        history.attempts -= 1
        history.sizes = sizes
        self.failures -= notes

    def settle(self, has_raised: bool) -> None:
        """When a call ends. One that has raised leaves nothing behind."""
        setbacks = self.setbacks.pop(threading.get_ident(), [])
        is_forgotten = has_raised or any(setback.is_passing for setback in setbacks)
        for setback in reversed(setbacks):
            if is_forgotten:
                setback.undo()
            elif setback.warning:
                warn_once(setback.warning, setback.warning)
