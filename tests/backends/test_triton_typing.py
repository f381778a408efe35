"""Our tree's types against those of the installed Triton. Both test environments run this."""

import pytest
import torch
import triton
import triton.language as tl

from autoselect.core.dtypes import HALVES, short_name
from autoselect.formula import tree
from tests.stand_ins import triton_backend


@triton.jit
def print_types(pointer):
    x = tl.load(pointer + tl.arange(0, 64))
    tl.static_print(tl.minimum(x, 20.0).dtype, tl.minimum(x, 0).dtype, tl.minimum(x, x).dtype)
    tl.static_print((x * 20.0).dtype, (x * 0).dtype, (x * x).dtype)
    tl.static_print((x / 20.0).dtype, (x / 0).dtype, (x / x).dtype)
    tl.store(pointer + tl.arange(0, 64), x)


@pytest.mark.parametrize("dtype", HALVES)
def test_steps_on_half_types_have_the_dtypes_that_triton_gives_them(dtype, monkeypatch, capsys):
    triton_backend(monkeypatch)
    print_types.warmup(getattr(torch, dtype), grid=(1,))
    x = tree.argument(0, dtype)
    ours = [tree.apply(op, x, other) for op in ("minimum", "mul", "div") for other in (20.0, 0, x)]
    assert [short_name(node.dtype) for node in ours] == capsys.readouterr().out.split()
