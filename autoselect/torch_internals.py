"""Every private name of torch that the package uses. A missing one costs speed, never an import."""

import functools
import pkgutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from autoselect.notices import warn_once


def _find(*paths: str, otherwise: Any) -> Any:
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

    return _find(*paths, otherwise=unknown)  # type: ignore[no-any-return]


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
    kinds = [kind for kind in ("cpu", "cuda", "npu") if hasattr(torch, kind)]
    return any(map(torch.is_autocast_enabled, kinds))


is_autocast_on: Callable[[], bool] = _find(
    "torch:_C._is_any_autocast_enabled", otherwise=_autocast_on_any_device
)
is_deterministic: Callable[[], bool] = _find(
    "torch:_C._get_deterministic_algorithms", otherwise=torch.are_deterministic_algorithms_enabled
)
without_function_modes: Callable[[], AbstractContextManager[object]] = _find(
    "torch:_C.DisableTorchFunction", otherwise=nullcontext
)
with_function_modes: Callable[[], AbstractContextManager[object]] = _find(
    "torch:_C._EnableTorchFunction", otherwise=nullcontext
)
hidden_from_dynamo: Callable[[Any], Any] = _find(
    "torch._compile:_disable_dynamo", otherwise=torch.compiler.disable
)
leaves_of: Callable[[Any], list[Any]] = _find(
    "torch.utils._pytree:tree_leaves",
    otherwise=lambda tree: pkgutil.resolve_name("torch.utils.pytree:tree_leaves")(tree),
)
_top_hooks = _find("torch:_C._autograd._top_saved_tensors_default_hooks", otherwise=lambda _: True)


def may_be_checkpointed() -> bool:
    """Whether saved tensors go through hooks. Torch 2.7 cannot say that they do not."""
    return bool(_top_hooks(True))


def as_constant_to_dynamo(function: Callable[[], bool]) -> Callable[[], bool]:
    """What torch.compiler.assume_constant_result does, without importing Dynamo."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


# What follows raises if torch has changed. Its callers catch that, and run the original.


def writes_to(tensor: Tensor) -> int:
    return tensor._version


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


def dynamo() -> Any:
    """The module, or None if it lacks what the decorator needs. Importing it takes a second."""
    if _find("torch._dynamo:optimize", otherwise=None) is None:
        _warn_of("torch._dynamo:optimize")
        return None
    return pkgutil.resolve_name("torch._dynamo")
