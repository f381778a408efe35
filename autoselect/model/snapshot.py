"""Running a model again and again from one state."""

import copy
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from autoselect.pointwise.trial_data import span


def _is_plain(x: torch.Tensor) -> bool:
    is_special = x.is_nested or x.is_quantized or x.is_meta or x.layout != torch.strided
    return type(x) is torch.Tensor and not is_special and x.numel() > 0


def _copies_of_views(views: dict[int, torch.Tensor], widen: bool) -> dict[int, torch.Tensor]:
    """Of one storage, of which only the part that they cover is copied."""
    start = min(int(x.storage_offset()) for x in views.values())
    end = max(int(x.storage_offset()) + span(x) for x in views.values())
    memory = next(iter(views.values())).as_strided((end - start,), (1,), start).clone()
    memory = widened(memory) if widen else memory
    return {
        k: memory.as_strided(x.shape, x.stride(), x.storage_offset() - start)
        for k, x in views.items()
    }


def fresh_copy(inputs: Any, widen: bool = False) -> Any:
    """Models write into their inputs and their caches. Copies keep their strides and aliasing."""
    copies: dict[int, Any] = {}
    by_storage: dict[tuple[object, ...], dict[int, torch.Tensor]] = {}
    for leaf in tree_leaves(inputs):
        if not isinstance(leaf, torch.Tensor):
            continue
        if _is_plain(x := leaf.detach()):
            storage = (x.device, x.untyped_storage().data_ptr(), x.dtype, x.is_conj(), x.is_neg())
            by_storage.setdefault(storage, {})[id(leaf)] = x
        else:
            copies[id(leaf)] = widened(x.clone()) if widen else x.clone()
    for views in by_storage.values():
        copies |= _copies_of_views(views, widen)
    return copy.deepcopy(inputs, copies)


def widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


class Snapshot:
    """A module's weights, buffers and attributes, and every random generator."""

    def __init__(self, module: torch.nn.Module | None) -> None:
        parts = list(module.modules()) if module is not None else []
        tables: list[dict[str, Any]] = [
            t for m in parts for t in (vars(m), m._buffers, m._parameters)
        ]
        self._tables = [(table, dict(table)) for table in tables]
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
                    tensor.data.copy_(value)
        random.setstate(self._python)
        np.random.set_state(self._numpy)

    @contextmanager
    def restored_afterwards(self, inputs: Any) -> Iterator[None]:
        tensors = [*self.tensors, *(x for x in tree_leaves(inputs) if isinstance(x, torch.Tensor))]
        devices = {x.device for x in tensors if x.device.type in ("cuda", "npu")}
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
