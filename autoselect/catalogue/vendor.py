"""Huawei's fused ops, which are what an A3's users would call instead of torch.

Signatures and limits are from op-plugin's `op_plugin_functions.yaml` and its documentation.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from autoselect.catalogue.implementation import Implementation

#: By the name of a built-in op, or of a layer in region/layers.py.
BY_NAME: dict[str, Implementation] = {}
_MOST_DIMENSIONS = 8
_FILL = -10000


def _npu() -> Any:
    """The NPU backend has imported it."""
    return sys.modules["torch_npu"]


def _implements(
    layer: str, name: str, when: Callable[..., bool], **more: Any
) -> Callable[[Any], None]:
    def accepts(*arguments: Any) -> bool:
        floats = [x for x in arguments if torch.is_tensor(x) and x.is_floating_point()]
        is_plain = all(x.dim() <= _MOST_DIMENSIONS and x.dtype == floats[0].dtype for x in floats)
        return hasattr(_npu(), name) and is_plain and when(*arguments)

    def register(function: Callable[..., Any]) -> None:
        BY_NAME[layer] = Implementation(name, function, "npu", accepts, is_vendors=True, **more)

    return register


def _is_a_norm(x: Tensor, weight: Any, eps: Any) -> bool:
    is_by_column = weight is None or getattr(weight, "shape", None) == x.shape[-1:]
    return x.dim() >= 2 and is_by_column and not torch.is_tensor(eps)


def _or_ones(weight: Tensor | None, x: Tensor) -> Tensor:
    return x.new_ones(x.shape[-1]) if weight is None else weight


def _have_one_shape(x: Any, y: Any) -> bool:
    return torch.is_tensor(x) and torch.is_tensor(y) and x.shape == y.shape and x.dim() > 0


@_implements("rms_norm", "npu_rms_norm", _is_a_norm)
def _rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Any:
    return _npu().npu_rms_norm(x, _or_ones(weight, x), eps)[0]


@_implements(
    "add_rms_norm",
    "npu_add_rms_norm",
    lambda x, y, weight, eps: _have_one_shape(x, y) and _is_a_norm(x, weight, eps),
)
def _add_rms_norm(x: Tensor, y: Tensor, weight: Tensor | None, eps: float) -> Any:
    """It has no backward pass, and a region of two results never needs one."""
    normed, _, total = _npu().npu_add_rms_norm(x, y, _or_ones(weight, x), eps)
    return total, normed


def _side_by_side(gate: Tensor, up: Tensor) -> Tensor:
    """Without a copy if they are the halves of one tensor, and no gradient must reach each."""
    is_next = up.storage_offset() == gate.storage_offset() + gate.shape[-1]
    is_shared = gate.untyped_storage().data_ptr() == up.untyped_storage().data_ptr()
    has_one_pitch = gate.stride() == up.stride() and gate.stride(-1) == 1
    needs_gradient = torch.is_grad_enabled() and (gate.requires_grad or up.requires_grad)
    if is_next and is_shared and has_one_pitch and not needs_gradient:
        both = gate.as_strided((*gate.shape[:-1], 2 * gate.shape[-1]), gate.stride())
        if both.is_contiguous():
            return both
    return torch.cat([gate, up], -1)


@_implements("swiglu", "npu_swiglu", _have_one_shape)
def _swiglu(gate: Tensor, up: Tensor) -> Any:
    return _npu().npu_swiglu(_side_by_side(gate, up), dim=-1)


@_implements("gelu", "npu_gelu", torch.is_tensor)
def _gelu(x: Tensor) -> Any:
    return _npu().npu_gelu(x, approximate="none")


@_implements("gelu_tanh", "npu_gelu", torch.is_tensor)
def _gelu_tanh(x: Tensor) -> Any:
    return _npu().npu_gelu(x, approximate="tanh")


def _are_scores(x: Any, mask: Tensor, scale: Any, mask_keeps: bool, fill: float) -> bool:
    if not torch.is_tensor(x) or torch.is_tensor(scale) or x.dim() != 4:
        return False
    has_whole_tiles = all(size % 32 == 0 and size <= 4096 for size in x.shape[-2:])
    return has_whole_tiles and torch.broadcast_shapes(x.shape, mask.shape) == x.shape


def _other_fill(x: Tensor, mask: Tensor, scale: float, mask_keeps: bool, fill: float) -> str | None:
    """A row whose scores all lie below the fill would give its weight to the masked places."""
    return None if fill == _FILL else f"it fills with {_FILL}, and the code with another number"


@_implements("masked_softmax", "npu_scaled_masked_softmax", _are_scores, flaw=_other_fill)
def _masked_softmax(x: Tensor, mask: Tensor, scale: float, mask_keeps: bool, fill: float) -> Any:
    return _npu().npu_scaled_masked_softmax(x, ~mask if mask_keeps else mask, scale)
