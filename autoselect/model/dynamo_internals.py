"""The private names of Dynamo that are needed while it traces a frame for us.

Every change to Dynamo here is made under its compile lock and undone before that is released, so
no other compilation sees it. A name that this torch lacks is left alone.
"""

import dataclasses
import functools
import itertools
import logging
import operator
import pkgutil
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch

from autoselect.core import torch_internals
from autoselect.core.callers import LIBRARIES
from autoselect.core.torch_internals import GLOBAL_HOOKS, find
from autoselect.model import break_internals, number_internals, numpy_internals
from autoselect.model.patch_internals import VARIABLES, Change, add_guard, replaced

_LAYERS_WITH_A_FAST_PATH = (torch.nn.modules.transformer, torch.nn.modules.activation)


def is_never_traced(frame: Any) -> bool:
    check = pkgutil.resolve_name("torch._dynamo.trace_rules:check")
    try:
        return bool(check(frame.f_code, frame=frame))
    except TypeError:  # Older versions go by the code alone.
        return bool(check(frame.f_code))


def has_attempted(frame_state: dict[str, Any]) -> bool:
    """Dynamo numbers a frame once it has found something in it to trace."""
    return "_id" in frame_state


def for_this_call_only(outcome: Any = None) -> Any:
    """The frame runs untraced. Dynamo would otherwise skip its code for good, for every caller."""
    outcome = outcome or pkgutil.resolve_name("torch._dynamo.types:ConvertFrameReturn")()
    return dataclasses.replace(outcome, apply_to_code=False)


def new_compartment() -> int:
    """For traces and limits apart from those of `torch.compile`. Older versions have only -1."""
    numbers = find("torch._dynamo.eval_frame:_next_isolate_recompiles_id", otherwise=iter(()))
    return next(numbers, -1)


def use_compartment(context: Any, compartment: int) -> None:
    context._isolate_recompiles_id = compartment


def new_size_history() -> dict[Any, Any]:
    """Which sizes and numbers have varied so far, and so are traced as symbols."""
    return defaultdict(find("torch._dynamo.pgo:CodeState", otherwise=None))


def guard_global_hooks(guards: Any) -> None:
    """Dynamo traces these hooks, but does not notice one that is added later."""
    traced = [*itertools.chain(*GLOBAL_HOOKS)]

    def are_the_same(_: object) -> bool:
        return [*itertools.chain(*GLOBAL_HOOKS)] == traced

    add_guard(guards.root.add_lambda_guard, are_the_same, "global module hooks are unchanged")


def guard_forwards(guards: Any, classes: Iterable[type]) -> None:
    """Dynamo does not notice that a class has been given another `forward`."""
    read = operator.attrgetter("forward")
    kinds = [kind for kind in classes if hasattr(kind, "forward")]  # A scripted one has none.
    traced = [*map(read, kinds)]

    def are_the_same(_: object) -> bool:
        return [*map(read, kinds)] == traced

    if kinds:
        add_guard(guards.root.add_lambda_guard, are_the_same, "each forward is unchanged")


def guard_own_forward(guards: Any, name: str, module: torch.nn.Module) -> None:
    """Torch 2.7 does not notice that this argument has been given a `forward` of its own."""

    def has_none(variables: dict[str, Any]) -> bool:
        return "forward" not in getattr(variables[name], "__dict__", ())

    if has_none({name: module}) and torch.__version__.startswith("2.7."):
        add_guard(guards.root.add_epilogue_lambda_guard, has_none, "it has no forward of its own")


def is_an_ops_own_error(error: BaseException | None) -> bool:
    """Whether tracing failed because an op refuses its arguments, as it will in eager."""
    return type(error).__name__ == "TorchRuntimeError"


def defer_to(guards: Any, older: Sequence[Any]) -> None:
    """Makes a trace refuse each call that an older one takes."""

    def none_fits(variables: dict[str, Any]) -> bool:
        with torch_internals.with_function_modes():  # They are off while guards run.
            return not any(each.cache_entry and each.check(variables) for each in older)

    add_guard(guards.root.add_epilogue_lambda_guard, none_fits, "no older trace fits")


def discard(guards: Any) -> None:
    """Dynamo forgets the trace that has these guards."""
    deleted = pkgutil.resolve_name("torch._dynamo.guards:DeletedGuardManagerWrapper")
    with torch_internals.compile_lock():
        if guards.cache_entry is not None:
            guards.extra_state.invalidate(guards.cache_entry, deleted("its call raised"))


def _is_not_nested(value: object) -> bool:
    return not getattr(value, "is_nested", False)


def _refusing_nested(add_tensor_guard: Callable[..., None]) -> Callable[..., None]:
    """Dynamo's guard reads the strides of whatever tensor comes, and aborts if it has none."""

    def add(guards: Any, example: torch.Tensor, *details: Any) -> None:
        if not example.is_nested:
            add_guard(guards.add_lambda_guard, _is_not_nested, "the tensor is not nested")
        add_tensor_guard(guards, example, *details)

    return add


def _keeping_fast_paths(call: Callable[..., Any]) -> Callable[..., Any]:
    """If traced, torch's attention layers leave their fast path, and padding gets other values."""
    questions = (
        torch.compiler.is_compiling,
        find("torch.nn.modules.activation:_is_make_fx_tracing", otherwise=None),
    )

    def answer(function: Any, tracer: Any, *arguments: Any, **keywords: Any) -> Any:
        is_a_layer = any(tracer.f_globals is vars(each) for each in _LAYERS_WITH_A_FAST_PATH)
        if is_a_layer and function.value in questions:
            return pkgutil.resolve_name(f"{VARIABLES}:ConstantVariable").create(False)
        return call(function, tracer, *arguments, **keywords)

    return answer


@contextmanager
def keeping_validation() -> Iterator[None]:
    """Dynamo's first use switches off the checks of `torch.distributions` in the process."""
    distribution = torch.distributions.Distribution
    validates = distribution._validate_args
    yield
    if distribution._validate_args != validates:
        distribution.set_default_validate_args(validates)
        # So that the program's own `torch.compile` still does that.
        find("torch._dynamo.eval_frame:TorchPatcher.patch.cache_clear", otherwise=bool)()


def _showing_ops_to(see: Callable[..., None], dispatch: Callable[..., Any]) -> Callable[..., Any]:
    tracing = threading.get_ident()

    def show(mode: Any, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if threading.get_ident() == tracing and getattr(op, "namespace", None) == "aten":
            see(op, args, kwargs or {})
        return dispatch(mode, op, types, args, kwargs)

    return show


def _noting_classes(classes: set[type], call: Callable[..., Any]) -> Callable[..., Any]:
    def note(module: Any, *arguments: Any, **keywords: Any) -> Any:
        classes.add(type(module.value))
        return call(module, *arguments, **keywords)

    return note


@contextmanager
def observing(see_op: Callable[..., None]) -> Iterator[set[type]]:
    """Shows each ATen op that is traced. It gives the classes of the modules that are called."""
    classes: set[type] = set()
    ops = functools.partial(_showing_ops_to, see_op)
    modules = functools.partial(_noting_classes, classes)
    with (
        replaced("torch._subclasses.fake_tensor:FakeTensorMode", "dispatch", ops),
        replaced(f"{VARIABLES}:UnspecializedNNModuleVariable", "call_function", modules),
    ):
        yield classes


def _for_other_threads_only(function: Callable[..., None]) -> Callable[..., None]:
    tracing = threading.get_ident()

    @functools.wraps(function)
    def call(*arguments: Any) -> None:
        if threading.get_ident() != tracing:
            function(*arguments)

    return call


@contextmanager
def _without_torchs_warnings() -> Iterator[None]:
    """What `TORCH_LOGS` asks for has a lower level, and still shows."""
    tracing = threading.get_ident()

    def is_shown(record: logging.LogRecord) -> bool:
        return record.thread != tracing or record.levelno < logging.WARNING

    loggers = list(logging.root.manager.loggerDict.items())
    torchs = (logger for name, logger in loggers if name.partition(".")[0] == "torch")
    with ExitStack() as stack:
        for handler in {each for logger in torchs for each in getattr(logger, "handlers", ())}:
            handler.addFilter(is_shown)
            stack.callback(handler.removeFilter, is_shown)
        yield


@contextmanager
def adapted(settings: dict[str, Any], sizes: dict[Any, Any], has_compiler: bool) -> Iterator[None]:
    """Dynamo as our traces need it. `sizes` is a size history."""
    changes: list[Change] = [
        ("torch:_C._dynamo.guards.GuardManager", "add_tensor_match_guard", _refusing_nested),
        (f"{VARIABLES}:TorchInGraphFunctionVariable", "call_function", _keeping_fast_paths),
        *break_internals.changes(has_compiler),
        *number_internals.CHANGES,
        *numpy_internals.CHANGES,
        ("torch._dynamo.pgo", "_CODE_STATE", lambda _: sizes),
        ("torch._dynamo.utils", "warn_once", _for_other_threads_only),
    ]
    if not has_compiler:
        # Only a compiler needs these. They tell every thread that it is being compiled, and take
        # back the random numbers that other threads have drawn meanwhile.
        changes += [
            ("torch.compiler", "_compile_session_context", lambda _: nullcontext),
            ("torch.random", "set_rng_state", _for_other_threads_only),
        ]
        # Dynamo would take `addcmul_` and the like apart, into slower calls that round otherwise.
        settings = {**settings, "enable_dynamo_decompositions": False}
        changes += [  # Older versions have no such setting.
            (f"{VARIABLES}:TensorVariable", f"method_{name}", lambda _: lambda *_, **__: None)
            for name in ("add_", "addcmul_", "addcdiv_")
        ]
    config = torch_internals.dynamo().config
    known = {name: value for name, value in settings.items() if hasattr(config, name)}
    with torch_internals.compile_lock(), config.patch(known), ExitStack() as stack:
        stack.enter_context(_without_torchs_warnings())
        for change in changes:
            stack.enter_context(replaced(*change))
        yield


def _place_and_cause(ending: Any) -> tuple[str | None, str]:
    frames = getattr(ending, "user_stack", None) or []
    own = [frame for frame in frames if not frame.filename.startswith(LIBRARIES)] or frames
    return f"{own[-1].filename}:{own[-1].lineno}" if own else None, str(ending.reason)


def break_that_ends(module: torch.fx.GraphModule) -> tuple[str | None, str] | None:
    """The place and the cause, if this graph ends at a graph break."""
    ending = getattr(module, "compile_subgraph_reason", None)
    return _place_and_cause(ending) if getattr(ending, "graph_break", False) else None


@contextmanager
def dynamos_failures() -> Iterator[list[tuple[str | None, str]]]:
    """Afterwards: the place and cause of each graph break, and of a frame that was given up."""
    breaks = find("torch._dynamo.utils:graph_break_reasons", otherwise=[])
    attempts = find("torch._dynamo.utils:get_compilation_metrics", otherwise=list)
    found: list[tuple[str | None, str]] = []
    count, before = len(breaks), attempts()[-1:]
    yield found
    found += map(_place_and_cause, breaks[count:])
    for attempt in attempts()[-1:]:
        if not (before and attempt is before[0]) and getattr(attempt, "fail_reason", None):
            file = attempt.fail_user_frame_filename or attempt.co_filename
            line = attempt.fail_user_frame_lineno or attempt.co_firstlineno
            cause = f"the whole function runs as before: {attempt.fail_reason}"
            found.append((f"{file}:{line}", cause))
