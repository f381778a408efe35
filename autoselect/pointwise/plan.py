"""The warm path: recognising a call, and launching its kernel."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn import Parameter

from autoselect.backends.layout import Argument, Layout
from autoselect.backends.protocol import Launch

_threads = torch.get_num_threads
_autocast = torch._C._is_any_autocast_enabled
_dispatch_modes = torch._C._len_torch_dispatch_stack
_transformed = torch._C._are_functorch_transforms_active
_tracing = torch._C._is_tracing
_grad_enabled = torch.is_grad_enabled


def signature(operands: Sequence[Any]) -> tuple[Any, ...] | None:
    """Equal for calls that can share a plan. None where only torch knows what to do.

    That is under a tracer, a transform or a dispatch mode, and for any tensor whose memory is
    not simply its values.
    """
    if _dispatch_modes() or _transformed() or _tracing() or forward_ad._current_level >= 0:
        return None
    parts: list[Any] = [_threads(), _autocast()]
    needs_grad = False
    for x in operands:
        kind = type(x)
        if kind is Tensor or kind is Parameter:
            try:
                if x.is_neg() or not x.data_ptr():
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
    parts.append(needs_grad and _grad_enabled())
    return tuple(parts)


class Plan:
    """Allocates the output as torch would, and launches into it."""

    def __init__(
        self,
        launch: Launch,
        layout: Layout,
        operands: Sequence[Argument],
        dtype: torch.dtype,
        destination: int | None = None,
    ) -> None:
        self._launch, self._layout, self._dtype = launch, layout, dtype
        tensors = {k: x for k, x in enumerate(operands) if isinstance(x, Tensor)}
        self._device = next(iter(tensors.values())).device
        wanted = (layout.shape, layout.strides, dtype)
        alike = [k for k, x in tensors.items() if (x.shape, x.stride(), x.dtype) == wanted]
        if destination is not None:
            self._position, self.run = destination, self._in_place
        elif alike:
            self._position, self.run = alike[0], self._like_an_operand
        else:
            self.run = self._from_scratch

    def _like_an_operand(self, *operands: Any) -> Tensor:
        out = torch.empty_like(operands[self._position])
        self._launch(out, *operands)
        return out

    def _from_scratch(self, *operands: Any) -> Tensor:
        out = self._layout.empty(self._dtype, self._device)
        self._launch(out, *operands)
        return out

    def _in_place(self, *operands: Any) -> Tensor:
        out: Tensor = operands[self._position]
        self._launch(out, *operands)
        torch.autograd.graph.increment_version(out)
        return out
