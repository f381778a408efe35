"""Running a model again and again from one state."""

import copy
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import numpy as np
import torch

from autoselect.backends import ACCELERATOR_TYPES
from autoselect.core.torch_internals import leaves_of, state_tables
from autoselect.precision.trial_data import span

_WIDEST_ELEMENT = 16


def _is_plain(x: torch.Tensor) -> bool:
    is_special = x.is_nested or x.is_quantized or x.is_meta or x.layout != torch.strided
    return (
        type(x) is torch.Tensor and not (is_special or x.is_conj() or x.is_neg()) and x.numel() > 0
    )


def _storage(x: torch.Tensor) -> tuple[object, ...]:
    return x.device, x.untyped_storage().data_ptr()


def _lies_within(view: torch.Tensor, whole: torch.Tensor) -> bool:
    after = view.data_ptr() + span(view) * view.element_size()
    is_inside = whole.data_ptr() <= view.data_ptr() and after <= whole.data_ptr() + whole.nbytes
    return is_inside and view.device == whole.device and span(whole) == whole.numel()


def _copies_of_views(views: dict[int, torch.Tensor]) -> dict[int, torch.Tensor]:
    """Of one storage, of which only the part that they cover is copied."""
    starts = {k: int(x.storage_offset()) * x.element_size() for k, x in views.items()}
    start = min(starts.values()) // _WIDEST_ELEMENT * _WIDEST_ELEMENT
    end = max(starts[k] + span(x) * x.element_size() for k, x in views.items())
    first = next(iter(views.values()))
    whole = first.new_empty(0, dtype=torch.uint8).set_(first.untyped_storage())
    memory = whole[start:end].clone().untyped_storage()
    return {
        k: x.new_empty(0).set_(memory, (starts[k] - start) // x.element_size(), x.shape, x.stride())
        for k, x in views.items()
    }


def _widened_views(views: dict[int, torch.Tensor]) -> dict[int, torch.Tensor]:
    """Of copies that share a storage. Those of one dtype go on sharing one."""
    wholes = {x.dtype: x.new_empty(0).set_(x.untyped_storage()) for x in views.values()}
    wide = {dtype: widened(whole) for dtype, whole in wholes.items()}
    return {
        k: wide[x.dtype].as_strided(x.shape, x.stride(), x.storage_offset())
        for k, x in views.items()
    }


def tensors_within(value: Any, seen: set[int]) -> Iterator[torch.Tensor]:
    """In containers, and in the attributes of objects, such as a dataclass or a cache."""
    for leaf in leaves_of(value):
        if id(leaf) in seen:
            continue
        seen.add(id(leaf))
        is_code = isinstance(leaf, ModuleType) or callable(leaf)
        if isinstance(leaf, torch.Tensor):
            yield leaf
        elif isinstance(leaf, torch.nn.Module) or not is_code:
            yield from tensors_within(getattr(leaf, "__dict__", {}), seen)


def _as_leaf(given: torch.Tensor, own: torch.Tensor) -> torch.Tensor:
    """What receives the gradient of a copy. A model may write into an input that is no leaf."""
    if given.is_leaf or 0 in own.stride():
        return own.requires_grad_()
    own.copy_(leaf := own.clone().requires_grad_())
    return leaf


def fresh_copy(
    inputs: Any, restored: Sequence[torch.Tensor], widen: bool = False
) -> tuple[Any, list[torch.Tensor]]:
    """Models write into their inputs and their caches. Copies keep their strides and aliasing.

    A view of one of the `restored` tensors is not copied, so that it goes on being one. With
    gradients on, it also gives the leaves that receive the inputs' gradients.
    """
    copies: dict[int, Any] = {}
    by_storage: dict[tuple[object, ...], dict[int, torch.Tensor]] = {}
    shared = [x for x in map(torch.Tensor.detach, restored) if _is_plain(x) and not widen]
    tensors = list(tensors_within(inputs, set()))
    for leaf in tensors:
        if not _is_plain(x := leaf.detach()):
            copies[id(leaf)] = widened(x.clone()) if widen else x.clone()
        elif any(_lies_within(x, whole) for whole in shared):
            copies[id(leaf)] = x
        else:
            by_storage.setdefault(_storage(x), {})[id(leaf)] = x
    for views in map(_copies_of_views, by_storage.values()):
        copies |= _widened_views(views) if widen else views
    for weight in (x for x in tensors if type(x) is torch.nn.Parameter):
        copies[id(weight)] = torch.nn.Parameter(copies[id(weight)], weight.requires_grad)
    wanted = (x for x in tensors if x.requires_grad and torch.is_grad_enabled())
    leaves = [_as_leaf(x, copies[id(x)]) for x in wanted]
    return copy.deepcopy(inputs, copies), leaves


def widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


class Snapshot:
    """A module's weights, buffers and attributes, and every random generator."""

    def __init__(self, module: torch.nn.Module | None) -> None:
        parts = list(module.modules()) if module is not None else []
        tables: list[dict[str, Any]] = [t for m in parts for t in (vars(m), *state_tables(m))]
        self._tables = [(table, dict(table)) for table in tables if isinstance(table, dict)]
        tensors = {id(x): x for t in tables for x in t.values() if isinstance(x, torch.Tensor)}
        self.tensors = list(tensors.values())
        # On the host, since a model may fill its device.
        self._values = [x.detach().to("cpu", copy=True) for x in self.tensors]
        self._python, self._numpy = random.getstate(), np.random.get_state()

    def _restore(self) -> None:
        for table, content in self._tables:
            table.clear()
            table.update(content)
        for tensor, value in zip(self.tensors, self._values, strict=True):
            if not torch.equal(tensor.detach().cpu(), value):
                with torch.inference_mode(tensor.is_inference()):
                    if tensor.shape != value.shape:
                        tensor.data = tensor.new_empty(value.shape)
                    tensor.data.copy_(value)
        random.setstate(self._python)
        np.random.set_state(self._numpy)

    @contextmanager
    def restored_afterwards(self, inputs: Any) -> Iterator[None]:
        tensors = [*self.tensors, *(x for x in leaves_of(inputs) if isinstance(x, torch.Tensor))]
        devices = {x.device for x in tensors if x.device.type in ACCELERATOR_TYPES}
        generators = [
            (getattr(torch, d.type), d, getattr(torch, d.type).get_rng_state(d)) for d in devices
        ]
        host = torch.get_rng_state()
        try:
            yield
        finally:
            self._restore()
            torch.set_rng_state(host)
            for api, device, state in generators:
                api.set_rng_state(state, device)
