"""No trial touches memory that is not ours."""

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter

from autoselect import autoselect, decisions
from autoselect.backends.targets import a3
from autoselect.backends.triton_source import define
from autoselect.core.errors import UnsupportedError
from autoselect.kernel import live
from autoselect.kernel.reach import find_reach
from autoselect.kernel.sandbox import Sandbox

# triton-ascend has block pointers, and stock Triton has descriptors in their place.
IN_BLOCKS = ["p = tl.make_block_ptr(X, (4000,), (2,), (8,), (16,), (0,))", "for i in range(5):"]
IN_BLOCKS += ["    tl.load(p)", "    p = tl.advance(p, (30,))"]
DESCRIBED = ["tl.make_tensor_descriptor(X, [30, 16], [64, 1], [2, 16]).load([28, 0])"]


def jit(*lines):
    body = "".join(f"    {line}\n" for line in ("c = tl.arange(0, 16)", *lines))
    return triton.jit(
        define(
            f"def k(X, I, n, U, E):\n{body}",
            "k",
            {"tl": tl, "triton": triton, "__name__": __name__},
        )
    )


def sandbox_for(kernel, grid=(3,)):
    given = {"X": torch.zeros(40), "I": torch.tensor([5, -2, 11], dtype=torch.int32), "n": 40}
    given |= {"U": torch.tensor([9, 0, 3]).to(torch.uint32), "E": torch.zeros(0)}
    return Sandbox(given, 2**30, lambda: find_reach(live.read_kernel(kernel)[0], given, grid))


@pytest.mark.parametrize(
    "lines",
    [
        ["tl.load(X + tl.program_id(0) * 16 + c)"],
        ["tl.load(X + n - 1 - tl.program_id(0) * 300 - c)"],
        ["tl.load(X + tl.load(I + tl.program_id(0)) * 200 + c)"],
        ["tl.load(X + tl.load(I + c, mask=c < 3, other=900))"],
        ["tl.load(X + (c * 77 % 50) * 9 + (c >> 1) - (c & 3) * 100)"],
        ["tl.load(X + tl.where(c < 3, c, c * 40).to(tl.int64))"],
        ["p = X + c", "for i in range(0, n, 8):", "    tl.load(p)", "    p += 100"],
        [
            "p = X",
            "for i in range(3):",
            "    for j in range(4):",
            "        p += 50",
            "tl.load(p - c * 40)",
        ],
        ["for i in range(n, -n, -7):", "    tl.load(X + i * 10)"],
        ["i = 0", "while i < n:", "    tl.load(X + i * 10 + c)", "    i += 16"],
        ["p = X", "if tl.program_id(0) == 1:", "    p = X + 500", "tl.load(p + c)"],
        ["i, j = tl.swizzle2d(tl.program_id(0), 1, 3, 4, 2)", "tl.load(X + i * 900 + j * 300)"],
        ["tl.load(X + tl.interleave(c, c * 50) + tl.zeros_like(tl.join(c, c).ravel()))"],
        ["tl.load(X + c * 3**4 + triton.next_power_of_2(600) - 1024)"],
        ["tl.load(X + (c * 99).to(I.dtype.element_ty) + c.shape[0])"],
        ["v, i = tl.max(c * 50, 0, return_indices=True)", "tl.load(X + v + i * 20)"],
        ["tl.load(X + tl.load(U + tl.program_id(0)) * 200 + c)"],
        ["tl.load(X + (tl.load(U + 1).to(tl.int64) - 1) * 200 + c)"],
        [
            "p, i = X, 0",
            "while n > i and n > 0:",
            "    p += 100",
            "    i += 3",
            "tl.load(p - c * 99)",
        ],
        ["i = n", "while i >= 0:", "    i -= 7", "    tl.load(X + (i - 33) * 90 + c)"],
        [
            "low, high = 0, n",
            "while low < high:",
            "    middle = (low + high) // 2",
            "    if tl.load(I + middle % 3) < 99:",
            "        low = middle + 1",
            "    else:",
            "        high = middle",
            "tl.load(X + low * 90 - c * 250)",
        ],
        IN_BLOCKS if a3.is_installed() else DESCRIBED,
    ],
    ids=lambda lines: lines[-1].strip(),
)
def test_every_address_of_a_trial_lies_in_our_own_copies(lines, monkeypatch):
    kernel, addresses = jit(*lines), []
    box = sandbox_for(kernel)
    storages = [box.arguments[name].untyped_storage() for name in ("X", "I", "U")]
    load = interpreter.InterpreterBuilder.create_masked_load

    def checked_load(builder, pointers, *args, **keywords):
        for address in pointers.data.flatten().tolist():
            addresses.append(address)
            assert any(0 <= address - s.data_ptr() <= s.nbytes() - 4 for s in storages)
        return load(builder, pointers, *args, **keywords)

    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_masked_load", checked_load)
    kernel[(3,)](**box.arguments)
    start = box.arguments["X"].data_ptr()
    assert any(not 0 <= address - start < 160 for address in addresses), "it should pass an end"


@pytest.mark.parametrize(
    ("lines", "reason"),
    [
        (["tl.load(X + n + c)"], "outside X"),
        (["tl.load(X + c * 2**30)"], "in X could not be bounded"),
        (["tl.load(X + tl.load(X).to(tl.int64))"], "in X could not be bounded"),
        (["tl.load(X + tl.atomic_add(I, 1))"], "in X could not be bounded"),
        (["tl.load(X + tl.load(I))", "tl.store(I, 99999)"], "in X could not be bounded"),
        (["i = 1", "for j in range(n):", "    i *= 2", "tl.load(X + i)"], "could not be bounded"),
        (["tl.load(tl.load(I).to(tl.pointer_type(tl.float32)))"], "pointers from integers"),
        (["tl.load(X + (tl.load(U + c) - 1))"], "could not be bounded"),
        (["tl.load(X + tl.maximum(c.to(tl.uint32), -1))"], "could not be bounded"),
        (["i, j = tl.swizzle2d(n, 0, 3, 4, 2)", "tl.load(X + i)"], "could not be bounded"),
        (
            ["p, i = X, 0", "while i < n:", "    p += 1", "    i += tl.load(I)", "tl.load(p)"],
            "bounded",
        ),
        (["i = 0", "while i < n or n > 0:", "    i += 1", "    tl.load(X + i)"], "bounded"),
        (["i = n", "while i < 99:", "    i -= 1", "    tl.load(X + i)"], "bounded"),
        (["tl.load(E + c, mask=c < 1)"], "outside E"),
        (["a = X.to(tl.int64)"], "gives a pointer to"),
        (
            ["tl.inline_asm_elementwise('ld.b32 $0, [$1];', '=r,l', [c], tl.int32, True, 1)"],
            "assembly",
        ),
    ],
)
def test_kernel_whose_addresses_are_not_known_to_be_ours_gets_no_trial(lines, reason):
    with pytest.raises(UnsupportedError, match=reason):
        sandbox_for(jit(*lines))


def test_empty_tensor_that_is_masked_out_and_a_clamped_index_get_a_trial():
    box = sandbox_for(
        jit("tl.load(E + c, mask=c < n - 40)", "tl.load(X + tl.clamp(c * 2**27, 0, n))")
    )
    assert box.arguments["X"].untyped_storage().nbytes() == 41 * 4


@triton.jit
def through_the_first(first, gap, N: tl.constexpr):
    lanes = first + tl.program_id(0) * gap + tl.arange(0, N)
    tl.store(lanes, tl.sigmoid(tl.load(lanes)))


@pytest.mark.parametrize("apart", ["near", "anywhere"])
def test_kernel_that_offsets_one_tensor_into_another_runs_once_as_written(apart, kernels_win):
    memory = torch.zeros(4096).numpy()
    first = torch.from_numpy(memory[:16])
    second = torch.from_numpy(memory[2048:2064]) if apart == "near" else torch.zeros(2**24)[:16]
    gap = (second.data_ptr() - first.data_ptr()) // 4
    autoselect(through_the_first)[(2,)](first, gap, N=16)
    assert first.tolist() == second.tolist() == [0.5] * 16
    [decision] = decisions()
    [refusal] = decision.candidates[1:]
    assert "outside first" in refusal.reason or "in first could not be" in refusal.reason
