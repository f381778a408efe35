"""What Triton's interpreter lacks to run a kernel for sm_90: bfloat16 products, tanh, and PTX."""

from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

# By the PTX manual: the function, its relative error, and whether it flushes subnormals.
_INSTRUCTIONS = {
    "rcp": (np.reciprocal, 2.0**-23, True),
    "ex2": (np.exp2, 2.5 * 2.0**-23, True),
    "lg2": (np.log2, 2.0**-22, False),
    "tanh": (np.tanh, 2.0**-11, False),
}


def _flushed(values: Any) -> Any:
    return np.where(np.abs(values) < 2.0**-126, values * 0, values)


def _at_a_bound(name: str, argument: Any) -> Any:
    """Each value errs by all that it may, up or down by its input's bits. Exact ones stay."""
    function, error, flushes = _INSTRUCTIONS[name]
    x = _flushed(argument.data) if flushes else argument.data
    result, up = function(x.astype(np.float64)), np.asarray(x).view(np.uint32) % 3 == 0
    result = np.where(result == 1, 1, result * (1 + np.where(up, error, -error))).astype(np.float32)
    return TensorHandle(_flushed(result) if flushes else result, tl.float32)


def _widened(handle: Any) -> Any:
    if handle.dtype != tl.bfloat16:
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def stand_in_for_sm_90(setattr: Any = setattr) -> None:
    dot, truncate = InterpreterBuilder.create_dot, InterpreterBuilder.create_fp_trunc

    def inline_assembly(builder: Any, text: str, constraints: str, given: Any, *_: Any) -> Any:
        result = _at_a_bound(text.partition(".")[0], *given)
        return SimpleNamespace(get_result=lambda position: result)

    def rounded(builder: Any, handle: Any, dtype: Any) -> Any:
        if dtype.scalar != tl.bfloat16:
            return truncate(builder, handle, dtype)
        bits = torch.tensor(handle.data).bfloat16().view(torch.int16).numpy().view(np.uint16)
        return TensorHandle(bits, tl.bfloat16)

    def tanh(x: Any) -> Any:
        return tl.tensor(TensorHandle(np.tanh(x.handle.data), tl.float32), x.type)

    builder = InterpreterBuilder
    setattr(builder, "create_inline_asm", inline_assembly)
    setattr(builder, "create_exp2", lambda _, x: _at_a_bound("ex2", x))
    setattr(builder, "create_dot", lambda b, x, y, *rest: dot(b, _widened(x), _widened(y), *rest))
    setattr(builder, "create_fp_trunc", rounded)
    setattr(libdevice, "tanh", tanh)
