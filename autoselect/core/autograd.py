"""Running trial graphs of our own without disturbing the caller's."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from autoselect.core.torch_internals import may_be_checkpointed


def _detached(x: Tensor) -> Tensor:
    """A function of ours, so that dispatch knows the hook to be lossless."""
    return x.detach()


@contextmanager
def own_autograd(pack: Callable[[Tensor], Any] | None = None) -> Iterator[None]:
    """Hides our trial graphs from the caller's hooks, which activation checkpointing counts."""
    hooks = torch.autograd.graph.saved_tensors_hooks(pack or _detached, lambda x: x)
    with torch.enable_grad(), hooks if pack or may_be_checkpointed() else nullcontext():
        yield


def autocast_dtype(device_type: str) -> torch.dtype | None:
    is_on = torch.is_autocast_enabled(device_type)
    return torch.get_autocast_dtype(device_type) if is_on else None
