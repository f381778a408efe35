"""A compiled C kernel with its plan, and the two ways to call it."""

import ctypes
import struct
from collections.abc import Callable, Sequence
from typing import Any

import torch

from autoselect.backends.native import extension

# A ctypes function of a packed plan and packed slots.
CFunction = Any


class CLaunch:
    """`slots` has a struct code for each output and operand. The `tables` follow those."""

    def __init__(
        self, function: CFunction, plan: bytes, slots: str, tables: Sequence[torch.Tensor] = ()
    ) -> None:
        self._function, self._plan, self._slots, self._tables = function, plan, slots, tuple(tables)
        # Two byte strings are the cheapest arguments that ctypes can pass.
        self._pack = struct.Struct(f"{slots}{'P' * len(tables)}").pack

    def reading(self, table: torch.Tensor) -> "CLaunch":
        return CLaunch(self._function, self._plan, self._slots, [table])

    def __call__(self, *operands: Any) -> None:
        """The outputs come first."""
        given = operands + self._tables
        values = [x.data_ptr() if isinstance(x, torch.Tensor) else x for x in given]
        if self._function(self._plan, self._pack(*values)):
            raise MemoryError

    def allocating(
        self, *outputs: tuple[tuple[int, ...], tuple[int, ...], torch.dtype]
    ) -> Callable[..., Any] | None:
        """A native function of the operands that returns new outputs, if one can be had.

        Each output is given by its shape, strides and dtype. Several are returned as a tuple.
        """
        if extension.module is None:
            return None
        address = ctypes.cast(self._function, ctypes.c_void_p).value
        function: Callable[..., Any] = extension.module.launcher(
            outputs, address, self._plan, self._tables
        )
        return function
