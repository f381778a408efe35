"""The table that warm_path.c reads, to find a call's function without running any Python."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autoselect.core import modes
from autoselect.core.calls import Function
from autoselect.core.torch_internals import (
    dispatch_modes,
    forward_level,
    is_deterministic,
    saved_tensor_hooks,
    tensor_guard,
)

# Shortcuts for one element count are tried in turn, so more would not be short.
MAX_SHORTCUTS_IN_BUCKET = 8


class Shortcut(NamedTuple):
    """warm_path.c reads the fields by position. A mode is a function, and what it must return."""

    run: Function
    guard: Callable[..., bool]
    modes: tuple[tuple[Callable[[], object], object], ...]


# By the first operand's element count.
Shortcuts = dict[int, tuple[Shortcut, ...]]


def add_shortcut(
    table: Shortcuts, operands: tuple[Any, ...], run: Function, is_incumbent: bool
) -> None:
    # A guard takes only distinct tensors.
    if not operands or len({id(x) for x in operands if isinstance(x, Tensor)}) < len(operands):
        return
    bucket = table.get(count := operands[0].numel(), ())
    if len(bucket) >= MAX_SHORTCUTS_IN_BUCKET:
        return
    readers: list[Callable[[], object]] = [torch.get_num_threads, is_deterministic]
    if any(x.requires_grad for x in operands):
        if saved_tensor_hooks():  # A checkpoint has new hooks for each call.
            return
        readers += [torch.is_grad_enabled, torch.is_anomaly_enabled, saved_tensor_hooks]
    if not is_incumbent:  # Torch itself honours modes and tangents.
        readers += [dispatch_modes, forward_level, modes.wants_originals.get]
    answers = tuple((read, read()) for read in readers)
    table[count] = (*bucket, Shortcut(run, tensor_guard(*operands), answers))
