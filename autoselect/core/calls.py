"""What decides how a call may be served, apart from its values."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from autoselect.core import modes
from autoselect.core.torch_internals import (
    dispatch_modes,
    forward_level,
    has_function_modes,
    is_autocast_on,
    is_deterministic,
    is_jit_tracing,
    is_transformed,
    pre_dispatch_modes,
    saved_tensor_hooks,
)

Function = Callable[..., Tensor]
MAX_PLANS = 4096
_threads = torch.get_num_threads
_grad_enabled = torch.is_grad_enabled
_HAS_NAMES = hasattr(Tensor, "has_names")  # Later versions of torch have no named tensors.
# Their saved-tensor hooks give back what they were given.
_LOSSLESS_HOOKS = ("torch.utils.checkpoint", "torch.autograd.graph", "autoselect.")


def is_intercepted() -> bool:
    """Whether a tracer, a transform or a dispatch mode must see torch's own ops."""
    if dispatch_modes() or is_transformed() or is_jit_tracing() or forward_level() >= 0:
        return True
    return bool(has_function_modes() and pre_dispatch_modes())


def is_autograd_watched() -> bool:
    """Whether the user looks at autograd's single steps, which a kernel does not have.

    Anomaly detection names them, and a hook may round what they save. Under a checkpoint, anomaly
    detection does not count: it may be on in only one of two passes that must run the same code.
    """
    if (hooks := saved_tensor_hooks()) is None:
        return torch.is_anomaly_enabled()
    return not str(getattr(hooks[0], "__module__", "")).startswith(_LOSSLESS_HOOKS)


def signature(operands: Sequence[Any]) -> tuple[Any, ...] | None:
    """Equal for calls that can share a plan. None where only torch knows what to do.

    That is where calls are intercepted, and for any tensor whose memory is not simply its values.
    The last part says whether a gradient is needed.
    """
    if is_intercepted() or modes.wants_originals.get():
        return None
    parts: list[Any] = [_threads(), is_autocast_on(), is_deterministic()]
    needs_grad = False
    for x in operands:
        kind = type(x)
        if kind is Tensor or kind is Parameter:
            try:
                if x.is_neg() or not x.data_ptr() or (_HAS_NAMES and x.has_names()):
                    return None
                parts += (x.shape, x.stride(), x.dtype, x.device)
            except RuntimeError:  # Sparse, nested and mkldnn tensors.
                return None
            needs_grad = needs_grad or x.requires_grad
            parts.append(x.requires_grad)
        elif kind is float or kind is int:
            parts.append(kind)
        else:
            return None
    training = needs_grad and _grad_enabled()
    return None if training and is_autograd_watched() else (*parts, training)


def as_results(returned: Any) -> tuple[Any, ...]:
    return returned if type(returned) is tuple and returned else (returned,)
