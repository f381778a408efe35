"""What Triton's own compiler makes of a launch. The GPU is stood in for, and computes nothing."""

import pytest
import torch
import triton
import triton.language as tl

from autoselect import autoselect, decisions
from autoselect.backends.targets import a3
from autoselect.formula import tree
from autoselect.formula.tree import arguments
from autoselect.kernel import selected
from autoselect.kernel.devices import Accelerator
from autoselect.precision.sites import SiteRule
from autoselect.precision.verdict import Verdict

pytestmark = pytest.mark.skipif(a3.is_installed(), reason="triton-ascend has no NVIDIA compiler")


@pytest.fixture
def cuda(monkeypatch):
    from tests.stand_ins.cuda import cuda_backend

    backend = cuda_backend(monkeypatch, "cpu:0")
    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "1")
    monkeypatch.setattr(selected, "target_for", lambda *_: Accelerator(backend))
    return backend


def mean(x, n):
    lanes = x + tl.arange(0, 64)
    tl.store(lanes, tl.load(lanes) / n)


def test_winner_for_an_argument_of_1_is_not_launched_with_another(cuda, favour, monkeypatch):
    favour("rounded")
    monkeypatch.setattr(
        SiteRule, "judge", lambda _, v: Verdict(0.0, None if v.op == "div_rn" else "no")
    )
    kernel = autoselect(triton.jit(mean))
    for n in (1, 7, 9, 2**40):
        kernel[(1,)](torch.ones(64), n)
    assert [decision.winner for decision in decisions()] == [
        *("div#1:fp32/number>fp32=rounded", "original", "original")
    ]


def test_site_is_gated_with_the_launchs_own_fusion_and_keyed_by_it(cuda, monkeypatch):
    asked = []

    def judge(gate, variant):
        asked.append(gate.compute.keywords["fuses"])
        return Verdict(None, "no")

    monkeypatch.setattr(SiteRule, "judge", judge)
    gated = []
    for default, options in [("1", {}), ("0", {}), ("0", {"enable_fp_fusion": True})]:
        monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", default)
        autoselect(triton.jit(mean))[(1,)](torch.ones(64), 0.5, **options)
        gated.append(set(asked))
        asked.clear()
    assert gated == [{True}, {False}, set()], "the third has the verdicts of the first"
    assert len(decisions()) == 3


@pytest.mark.parametrize("fuses", [True, False])
def test_gates_own_kernel_contracts_only_if_the_users_does(cuda, fuses, monkeypatch):
    codes = []
    load = triton.compiler.CompiledKernel._init_handles
    monkeypatch.setattr(
        triton.compiler.CompiledKernel,
        "_init_handles",
        lambda compiled: codes.append(compiled.asm["ptx"]) or load(compiled),
    )
    [x] = arguments(["float32"])
    Accelerator(cuda).compute(
        tree.apply("add", tree.apply("mul", x, x), 3.0), [torch.ones(64)], fuses
    )
    assert codes and ("fma.rn" in codes[-1]) == fuses


def slots(places, size, STRIDE: tl.constexpr):
    lanes = places + tl.arange(0, 64)
    place = tl.load(lanes)
    tl.store(lanes, place // size * STRIDE + place % size)


@pytest.mark.parametrize(("size", "stride"), [(7, 16), (1, 2**32)])
def test_integer_form_compiles_with_an_argument_of_1_and_a_constant_past_int32(
    cuda, favour, size, stride
):
    favour("vectorised")
    autoselect(triton.jit(slots))[(1,)](torch.zeros(64, dtype=torch.int64), size, stride)
    assert decisions()[0].outcome("integers#1=vectorised").status in ("won", "duplicate")
