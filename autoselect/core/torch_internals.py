"""The private names of torch that the package uses. A missing one costs speed, never an import.

Those that only tracing needs are in model/*_internals.py.
"""

import functools
import pkgutil
import sys
import threading
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils import checkpoint

from autoselect.core.errors import warn_once


def find(*paths: str, otherwise: Any) -> Any:
    for path in paths:
        try:
            return pkgutil.resolve_name(path)
        except (ImportError, AttributeError):
            continue
    return otherwise


def _warn_of(path: str) -> None:
    name = path.replace(":", ".")
    warn_once(path, f"torch {torch.__version__} has no {name}, so code runs as it would without us")


def _reason_to_step_aside(*paths: str) -> Callable[[], Any]:
    """A question whose answer "yes" leaves a call to torch. If it cannot be asked, that is yes."""

    def unknown() -> bool:
        _warn_of(paths[0])
        return True

    return find(*paths, otherwise=unknown)  # type: ignore[no-any-return]


dispatch_modes = _reason_to_step_aside("torch:_C._len_torch_dispatch_stack")
is_transformed = _reason_to_step_aside("torch:_C._are_functorch_transforms_active")
is_jit_tracing = _reason_to_step_aside("torch:_C._is_tracing")
has_function_modes = _reason_to_step_aside("torch:_C._is_torch_function_mode_enabled")
pre_dispatch_modes = _reason_to_step_aside("torch._ops:_len_torch_dispatch_stack_pre_dispatch")
# The second is its name in torch 2.7, and logs a warning in later versions.
is_fx_tracing = _reason_to_step_aside(
    "torch.fx._symbolic_trace:is_fx_symbolic_tracing", "torch.fx._symbolic_trace:is_fx_tracing"
)
#: It is -1 outside forward-mode AD. A partial, since the warm path runs no Python.
forward_level: Callable[[], Any] = functools.partial(vars(forward_ad).get, "_current_level", 0)


def _autocast_on_any_device() -> bool:
    accelerator = torch.accelerator.current_accelerator()
    return any(map(torch.is_autocast_enabled, {"cpu", accelerator.type if accelerator else "cpu"}))


is_autocast_on: Callable[[], bool] = find(
    "torch:_C._is_any_autocast_enabled", otherwise=_autocast_on_any_device
)
is_deterministic: Callable[[], bool] = find(
    "torch:_C._get_deterministic_algorithms", otherwise=torch.are_deterministic_algorithms_enabled
)
is_profiling: Callable[[], bool] = find("torch:_C._autograd._profiler_enabled", otherwise=bool)
without_function_modes: Callable[[], AbstractContextManager[object]] = find(
    "torch:_C.DisableTorchFunction", otherwise=nullcontext
)
with_function_modes: Callable[[], AbstractContextManager[object]] = find(
    "torch:_C._EnableTorchFunction", otherwise=nullcontext
)
hidden_from_dynamo: Callable[[Any], Any] = find(
    "torch._compile:_disable_dynamo", otherwise=torch.compiler.disable
)
_tracing_context = _reason_to_step_aside("torch._guards:TracingContext.try_get")
InferenceMode: Any = find("torch:_C._InferenceMode", otherwise=torch.inference_mode)
leaves_of: Callable[[Any], list[Any]] = find(
    "torch.utils._pytree:tree_leaves",
    otherwise=lambda tree: pkgutil.resolve_name("torch.utils.pytree:tree_leaves")(tree),
)
#: A checkpoint raises it from inside an op, once all that it needs has been saved again.
StopRecomputation: Any = find("torch.utils.checkpoint:_StopRecomputationError", otherwise=())


def _guessed_hooks() -> tuple[object] | None:
    """Torch 2.7 tells only whether there are any, by refusing to disable them."""
    autograd: Any = torch._C._autograd
    if not autograd._saved_tensors_hooks_is_enabled():
        return None
    try:
        autograd._saved_tensors_hooks_disable("")
    except RuntimeError:
        frames = (frame for frame, _ in traceback.walk_stack(None))
        is_a_checkpoint = any(frame.f_globals is vars(checkpoint) for frame in frames)
        return (checkpoint.checkpoint if is_a_checkpoint else None,)
    finally:
        autograd._saved_tensors_hooks_enable()
    return None


def _follow_saved_tensor_hooks() -> Callable[[], Any]:
    """For torch 2.7. Only hooks that came before this, or from another thread, are guessed."""
    autograd: Any = torch._C._autograd
    push, pop = (
        autograd._push_saved_tensors_default_hooks,
        autograd._pop_saved_tensors_default_hooks,
    )
    thread = threading.local()

    def noting_push(*hooks: Any) -> None:
        push(*hooks)
        thread.hooks = (*getattr(thread, "hooks", ()), hooks)

    def noting_pop() -> None:
        pop()
        thread.hooks = getattr(thread, "hooks", ())[:-1]

    autograd._push_saved_tensors_default_hooks = noting_push
    autograd._pop_saved_tensors_default_hooks = noting_pop
    return lambda: hooks[-1] if (hooks := getattr(thread, "hooks", ())) else _guessed_hooks()


_top_hooks = find("torch:_C._autograd._top_saved_tensors_default_hooks", otherwise=None)
#: The hooks that pack and unpack saved tensors here, or None.
saved_tensor_hooks: Callable[[], Any] = (
    functools.partial(_top_hooks, True) if _top_hooks else _follow_saved_tensor_hooks()
)


def may_be_checkpointed() -> bool:
    """Whether saved tensors go through hooks."""
    return bool(saved_tensor_hooks())


def as_constant_to_dynamo(function: Callable[[], bool]) -> Callable[[], bool]:
    """What torch.compiler.assume_constant_result does, without importing Dynamo."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def own_call(module: torch.nn.Module) -> Callable[..., Any]:
    """Its hooks and its `forward`, however its call is redirected."""
    call = getattr(type(module), "_call_impl", None) or type(module).forward
    return functools.partial(call, module)


DYNAMO = "torch._dynamo"
REDIRECTION, REPLICATE = "_compiled_call_impl", "_replicate_for_data_parallel"


def redirected_call(module: torch.nn.Module) -> object:
    return vars(module).get(REDIRECTION)


def is_compiled(target: object) -> bool:
    """Whether `torch.compile` gave it."""
    is_wrapped = hasattr(target, "_torchdynamo_orig_callable") or hasattr(target, "_orig_mod")
    return is_wrapped and not getattr(target, "_torchdynamo_disable", False)


def set_unscripted(module: torch.nn.Module, attributes: dict[str, Any]) -> None:
    """TorchScript would otherwise try to give each a type, and raise."""
    ignored = {*getattr(module, "__jit_ignored_attributes__", ()), *attributes}
    vars(module).update(attributes, __jit_ignored_attributes__=sorted(ignored))


def unset_unscripted(module: torch.nn.Module, names: Collection[str]) -> None:
    own = vars(module)
    for name in names:
        own.pop(name, None)
    ignored = set(own.get("__jit_ignored_attributes__", ())) - set(names)
    own.pop("__jit_ignored_attributes__", None)
    if ignored - set(getattr(module, "__jit_ignored_attributes__", ())):
        own["__jit_ignored_attributes__"] = sorted(ignored)


def redirect_call(module: torch.nn.Module, call: Callable[..., Any] | None) -> None:
    """As `Module.compile` does. Dynamo looks past it, and a copy or a pickle drops it."""
    if call is None:
        vars(module).pop(REDIRECTION, None)
    else:
        set_unscripted(module, {REDIRECTION: call})


def module_calling(frame: FrameType) -> torch.nn.Module | None:
    """If this is a frame of torch's own code for calling a module."""
    return frame.f_locals.get("self") if frame.f_globals is _MODULE_GLOBALS else None


_MODULE_GLOBALS = vars(torch.nn.modules.module)
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
GLOBAL_HOOKS = [_MODULE_GLOBALS.get(f"_global{name}", {}) for name in _HOOKS]


def has_hooks(module: torch.nn.Module) -> bool:
    return any(map(vars(module).get, _HOOKS)) or any(GLOBAL_HOOKS)


def has_children(module: torch.nn.Module) -> bool:
    return bool(vars(module).get("_modules"))


def overrides_its_call(module: torch.nn.Module) -> bool:
    """Between `__call__` and `forward`."""
    own, torchs = (getattr(kind, "_call_impl", None) for kind in (type(module), torch.nn.Module))
    return own is not torchs


_set_frame_hook = find("torch:_C._dynamo.eval_frame.set_eval_frame", otherwise=lambda _: True)
_set_compartment = find(
    "torch:_C._dynamo.eval_frame.set_eval_frame_isolate_recompiles_id", otherwise=abs
)


def is_dynamo_watching() -> bool:
    """Whether it traces each frame that starts. torch 2.7's own getter loses a reference."""
    hook = _set_frame_hook(None)
    _set_frame_hook(hook)
    return hook is not None


def if_traced(
    function: Callable[..., Any], compartment: int, module: Any, *arguments: Any, otherwise: object
) -> Any:
    """Calls `function` with `module` and the rest, in a trace that Dynamo has if one fits.

    Not for a module with hooks, and not after `torch.compiler.set_stance`.
    """
    stance = getattr(sys.modules.get("torch._dynamo.eval_frame"), "_stance", None)
    if getattr(stance, "stance", None) != "default" or has_hooks(module):
        return otherwise
    outer, hook = _set_compartment(compartment), _set_frame_hook(False)  # As `_dynamo.run` does.
    try:
        return function(module, *arguments, otherwise)
    finally:
        _set_frame_hook(hook)
        _set_compartment(outer)


@functools.cache
def inline_only(function: Callable[..., Any]) -> None:
    """Dynamo may follow a call into it, but starts no trace in it, or in `is_dynamo_watching`."""
    skip = find("torch._dynamo.eval_frame:skip_code", otherwise=lambda _: None)
    for each in (function, is_dynamo_watching):
        skip(each.__code__)


def is_inside_a_compiler() -> bool:
    """On this thread. `torch.compiler.is_compiling` is true while any thread compiles."""
    return _tracing_context() is not None


def compile_lock() -> AbstractContextManager[object]:
    return find("torch._dynamo.convert_frame:compile_lock", otherwise=nullcontext())  # type: ignore[no-any-return]


def is_another_thread_tracing() -> bool:
    lock = getattr(sys.modules.get("torch._dynamo.convert_frame"), "compile_lock", None)
    if lock is not None and lock.acquire(blocking=False):
        lock.release()
        return False
    return lock is not None


def is_foreign_op(target: object) -> bool:
    """One of `torch.ops` that is not ATen's or ours, nor holds a graph."""
    name = getattr(getattr(target, "_overloadpacket", target), "_qualified_op_name", "aten::")
    return not name.startswith(("aten::", "autoselect::"))


def source_of(placeholder: torch.fx.Node) -> str:
    """How the traced code reaches this input, such as `G['math'].pi`."""
    name = getattr(getattr(placeholder.meta.get("grapharg"), "source", None), "name", "")
    return str(name() if callable(name) else name)


def regenerate(module: torch.fx.GraphModule) -> None:
    """Dynamo's graphs put off writing their code until it is asked for."""
    module.recompile()
    module.code  # noqa: B018


# What follows raises if torch has changed. Its callers catch that, and run the original.


def writes_to(tensor: Tensor) -> int:
    return tensor._version


def arguments_of(
    op: Any, args: Sequence[Any], keywords: Mapping[str, Any]
) -> tuple[dict[str, Any], list[Any]]:
    """Of a call of an ATen op: all of them by name, and those that it writes."""
    declared = op._schema.arguments
    given = {each.name: keywords.get(each.name, each.default_value) for each in declared}
    given.update(zip(list(given), args, strict=False))
    return given, [given[x.name] for x in declared if x.alias_info and x.alias_info.is_write]


def base_of(view: Tensor) -> Tensor | None:
    return view._base


def state_tables(module: torch.nn.Module) -> list[dict[str, Any]]:
    """Its own parameters and buffers, in the dicts that it reads them from."""
    return [module._parameters, module._buffers]


def extension_file() -> str:
    return str(torch._C.__file__)


def cpu_allocator() -> Callable[..., Tensor]:
    """The one that Inductor's generated code calls."""
    return pkgutil.resolve_name("torch:_C._dynamo.guards._empty_strided_cpu")  # type: ignore[no-any-return]


def tensor_guard(*tensors: Tensor) -> Callable[..., bool]:
    """Accepts distinct tensors with the same type, shape, strides, dtype and device as these.

    `requires_grad` must match too, and the dispatch keys, which reveal autocast and tracers.
    """
    guards = pkgutil.resolve_name("torch:_C._dynamo.guards.TensorGuards")
    return guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check  # type: ignore[no-any-return]


@contextmanager
def real_tensors() -> Iterator[None]:
    """Inside a Dynamo backend, new tensors would otherwise be fake."""
    with pkgutil.resolve_name("torch._subclasses.fake_tensor:unset_fake_temporarily")():
        yield


@contextmanager
def outside_the_trace(device: torch.device) -> Iterator[None]:
    """Inside a Dynamo backend, for running and compiling graphs that are not the traced one."""
    guards = pkgutil.resolve_name("torch._guards")
    with guards.tracing(None), torch.autocast(device.type, enabled=False):
        yield


@contextmanager
def own_compile_metrics() -> Iterator[None]:
    """Dynamo refuses to record a second backward pass as part of the frame that it is compiling."""
    record = pkgutil.resolve_name("torch._dynamo.utils:get_metrics_context")()
    outer, record._metrics = record._metrics, {}
    try:
        yield
    finally:
        record._metrics = outer


def value_when_traced(number: Any) -> Any:
    """Of a symbolic number, without adding a guard. None if it comes from a tensor's data."""
    return number.node.hint if isinstance(number, torch.SymInt | torch.SymFloat) else number


def _without_autograd_cache() -> AbstractContextManager[object]:
    patch = pkgutil.resolve_name("torch._functorch.config:patch")
    return patch(enable_autograd_cache=False, enable_remote_autograd_cache=False)  # type: ignore[no-any-return]


def run_backend(
    backend: str | Callable[..., Any],
    module: Any,
    inputs: Any,
    options: dict[str, Any],
    may_cache: bool,
) -> Callable[..., Any]:
    if backend == "inductor":  # torch_npu loads its code generator in a patch of this wrapper.
        wrapper = torch._TorchCompileInductorWrapper(None, options, None)
        with nullcontext() if may_cache else _without_autograd_cache():
            return wrapper(module, list(inputs))  # type: ignore[no-any-return]
    function = pkgutil.resolve_name("torch._dynamo:lookup_backend")(backend)
    return function(module, list(inputs), **({"options": options} if options else {}))  # type: ignore[no-any-return]


@contextmanager
def above_autograd() -> Iterator[None]:
    """Inside a custom op, torch has switched autograd off."""
    keys = torch._C.DispatchKey
    excluded = torch._C._dispatch_tls_local_exclude_set()
    for key in (keys.AutogradFunctionality, keys.AutogradOther, keys.ADInplaceOrView):
        excluded = excluded.remove(key)
    with torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded):
        yield


def dynamo() -> Any:
    """The module, or None if it lacks what the decorator needs. Importing it takes a second."""
    if find("torch._dynamo:optimize", otherwise=None) is None:
        _warn_of("torch._dynamo:optimize")
        return None
    return pkgutil.resolve_name("torch._dynamo")


def decompositions() -> dict[Any, Any]:
    """For each aten op, the same in simpler ones."""
    return dict(find("torch._decomp:decomposition_table", otherwise={}))
