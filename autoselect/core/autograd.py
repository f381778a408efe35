"""Running trial graphs of our own without disturbing the caller's."""

from collections.abc import Callable, Iterable, Iterator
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


def steps_behind(outputs: Iterable[Tensor]) -> list[Any]:
    """Each node of their autograd graph, once."""
    pending: list[Any] = [x.grad_fn for x in outputs]
    seen: dict[Any, None] = {}
    while pending:
        if (step := pending.pop()) is not None and step not in seen:
            seen[step] = None
            pending += [earlier for earlier, _ in step.next_functions]
    return list(seen)


def autocast_dtype(device_type: str) -> torch.dtype | None:
    is_on = torch.is_autocast_enabled(device_type)
    return torch.get_autocast_dtype(device_type) if is_on else None
