"""@autoselect on Triton kernels. In a race, a scripted clock stands in for a device."""

import subprocess

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from torch.testing import assert_close
from triton.runtime import interpreter

from autoselect import autoselect, configure, decisions
from autoselect.backends.targets import a3
from autoselect.kernel import devices, sandbox
from examples.attention import attention, attention_kernel
from tests.catalogue import outcome
from tests.launches import ATTENTION
from tests.processes import ROOT, finish, python, start


@pytest.fixture
def timed(monkeypatch, favour):
    monkeypatch.setattr(devices.Interpreter, "untimed", None)
    favour()
    return favour


def names(decision):
    return [candidate.name for candidate in decision.candidates[1:]]


def test_attention_sites_are_found_and_gated_but_untimed_and_the_original_runs():
    q, k, v = torch.randn(3, 1, 64, 16)
    assert torch.equal(attention(q, k, v), attention(q, k, v, attention_kernel.fn))
    assert_close(
        attention(q, k, v),
        torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True),
    )
    [decision] = decisions()
    assert (decision.winner, decision.speedup, decision.device) == (
        "original",
        None,
        "Triton interpreter",
    )
    for name in (
        "exp2#1:fp32=exp_ln2",
        "exp2#2:fp32=exp_ln2",
        "normalise#1:fp32=reciprocal",
    ):
        found = outcome(decision, name)
        assert (found.status, found.time_us) == ("untimed", None) and found.error < 1
    # The logarithm is stored as it is, so that of a power of two must stay whole.
    assert outcome(decision, "log2#1:fp32=log_log2e").reason.endswith("the original is exact")


def test_attention_example_runs():
    assert "normalise#1:fp32=reciprocal: untimed" in finish(start([ATTENTION])).stdout


def test_faster_formulation_is_chosen_stored_launched_later_and_given_as_a_patch(
    timed, tmp_path, monkeypatch
):
    monkeypatch.chdir(ROOT)
    timed("exp_ln2", "reciprocal")
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 1, 32, 16)
    with configure(budget_s=30):
        result = attention(q, k, v)
    [decision] = decisions()
    assert (
        decision.winner.count("=exp_ln2") == 2 and "normalise#1:fp32=reciprocal" in decision.winner
    )
    assert not torch.equal(result, attention(q, k, v, attention_kernel.fn))
    assert "+    acc = acc * (1.0 / total[:, None])" in decision.patch
    subprocess.run(["git", "apply", "--check", "-"], input=decision.patch, text=True, check=True)
    code = """
        from examples.attention import attention
        scripted.forbid_timing()
        torch.manual_seed(0)
        print(attention(*torch.randn(3, 1, 32, 16)).tolist(), decisions()[0].tuned_at)
    """
    assert python(tmp_path, code).stdout == f"{result.tolist()} {decision.tuned_at}\n"


@triton.jit
def halve_exponential(v):
    return tl.exp2(v) * 0.5


@triton.jit
def accumulate(
    source, target, totals, counter, stride, N: tl.constexpr, WITH_LOG: tl.constexpr = False
):
    lanes = tl.arange(0, N)
    y = halve_exponential(tl.load(source + lanes * stride))
    if WITH_LOG:
        y = tl.log(y)
    tl.store(target + lanes * stride, y)
    tl.atomic_add(totals + lanes, tl.load(source + lanes * stride))
    tl.atomic_add(counter, tl.abs(stride))


def test_in_place_and_atomic_launch_takes_effect_once_with_aliasing_and_strides_kept(timed):
    timed("polynomial")
    selected, buffer = autoselect(accumulate), torch.rand(40)
    x, expected = buffer[3:35:2], buffer.clone()
    totals, counter, running = torch.zeros(16), torch.zeros(1, dtype=torch.int32), torch.zeros(16)
    for launch in (1, 2):
        selected[(1,)](x, x, totals, counter, 2, N=16)
        expected[3:35:2] = expected[3:35:2].exp2() / 2
        running += expected[3:35:2]
        assert_close((buffer, totals, counter.item()), (expected, running, 2 * launch))
    [decision] = decisions()
    assert decision.winner == "exp2#1:fp32=polynomial"
    sites = {name.partition(":")[0] for name in names(decision)}
    assert sites == {"exp2#1"}, "dead and integer sites are free"
    assert "+@triton.jit" in decision.patch

    selected[(1,)](x, x, totals, counter, 2, N=16, WITH_LOG=True)
    assert any(name.startswith("log#1") for name in names(decisions()[1]))


@triton.jit
def mixed(x_pointer, out, buckets, N: tl.constexpr):
    lanes = tl.arange(0, N)
    x = tl.load(x_pointer + lanes)
    wide = tl.exp2(x.to(tl.float32))
    scrubbed = tl.where(x > 0, x, 0)
    tl.static_assert(scrubbed.dtype == tl.float16)
    pinned = tl.sigmoid(wide)  # autoselect: keep
    tl.store(out + lanes, wide + scrubbed + pinned)
    tl.store(buckets + lanes, tl.log2(wide + 8))


def test_each_site_is_its_own_reference_in_its_own_dtype(timed):
    timed("short_polynomial", "propagating", "half_sum")
    x, out, buckets = (
        torch.rand(16).half(),
        torch.empty(16).half(),
        torch.empty(16, dtype=torch.int32),
    )
    autoselect(mixed)[(1,)](x, out, buckets, N=16)
    [decision] = decisions()
    assert outcome(decision, "relu#1:fp16=propagating").reason.endswith("NaN at x=NaN, expected 0")
    assert outcome(decision, "relu#1:fp16=half_sum").status == "rejected"
    assert outcome(decision, "log2#1").reason.endswith("it feeds a store of int32")
    assert names(decision) and not any("sigmoid" in name for name in names(decision))


@triton.jit
def widened(x_pointer, out, N: tl.constexpr):
    x = tl.load(x_pointer + tl.arange(0, N))
    kept = tl.where(x > 0, x, 0)
    tl.static_assert(kept.dtype == tl.float16)
    tl.store(out + tl.arange(0, N), tl.exp2(x.to(tl.float32)) + kept)


def test_float32_site_behind_a_half_pointer_gets_float32_verdicts_and_results_keep_dtype(timed):
    timed("short_polynomial", "max_zero")
    autoselect(widened)[(1,)](torch.randn(16).half(), torch.empty(16).half(), N=16)
    [decision] = decisions()
    assert outcome(decision, "exp2#1:fp32=short_polynomial").status == "rejected"
    assert decision.winner == "relu#1:fp16=max_zero"


@triton.jit
def cancelling(x_pointer, out, less, N: tl.constexpr):
    x = tl.load(x_pointer + tl.arange(0, N))
    tl.store(out + tl.arange(0, N), tl.exp2(x) - less)


def test_replacement_that_passes_alone_but_changes_the_output_is_rejected(timed):
    timed("polynomial")
    autoselect(cancelling)[(1,)](20 + torch.arange(16) * 2e-4, torch.empty(16), 2.0**20, N=16)
    found = outcome(decisions()[0], "exp2#1:fp32=polynomial")
    assert (found.status, found.example) == ("rejected", None)
    assert found.reason == "an element of out differs from the original's", "it quotes no value"


@triton.jit
def through_a_table(table, N: tl.constexpr):
    pointers = tl.load(table).to(tl.pointer_type(tl.float32)) + tl.arange(0, N)
    tl.store(pointers, tl.exp2(tl.load(pointers)))


def test_pointer_table_and_copies_that_do_not_fit_run_the_original_once_and_say_why(
    timed, monkeypatch
):
    x = torch.ones(16)
    autoselect(through_a_table)[(1,)](torch.tensor([x.data_ptr()]), N=16)
    assert x.tolist() == [2.0] * 16
    monkeypatch.setattr(sandbox, "MAX_BYTES", 8)
    autoselect(cancelling)[(1,)](x, x, 2.0**20, N=16)
    assert x.tolist() == [4.0 - 2**20] * 16
    reasons = [decision.candidates[1].reason for decision in decisions()]
    assert "pointers from integers" in reasons[0] and "do not fit" in reasons[1]


def test_runs_that_vary_by_themselves_are_allowed_their_spread():
    out, noise = torch.zeros(8), iter([0.0, 0.01, -0.01, 0.0])
    box = sandbox.Sandbox({"out": out}, 2**20, dict)
    box.learn(lambda: box.arguments["out"].fill_(1 + next(noise)))
    verdicts = [
        box.judge(lambda v=v: box.arguments["out"].fill_(v), "default") for v in (1.015, 1.1)
    ]
    assert [verdict.passed for verdict in verdicts] == [True, False]
    assert out.tolist() == [0.0] * 8


def plain(x_pointer, out, n, BLOCK: tl.constexpr, EVEN: tl.constexpr):
    lanes = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + lanes, tl.exp2(tl.load(x_pointer + lanes, mask=lanes < n)), mask=lanes < n)


@pytest.mark.skipif(a3.is_installed(), reason="its interpreter cannot run triton.autotune")
@pytest.mark.parametrize("position", ["above", "between", "below"])
def test_autotune_and_heuristics_work_on_either_side_and_only_the_chosen_config_is_searched(
    position, timed
):
    def bench(call, quantiles):
        call()
        return [1.0] * len(quantiles)

    autotune = triton.autotune(
        [triton.Config({"BLOCK": b}) for b in (16, 32)], key=["n"], do_bench=bench
    )
    heuristics = triton.heuristics({"EVEN": lambda arguments: arguments["n"] % 16 == 0})
    original = autotune(heuristics(triton.jit(plain)))
    kernel = {
        "above": lambda: autoselect(original),
        "between": lambda: autotune(autoselect(original.fn)),
        "below": lambda: autotune(heuristics(autoselect(triton.jit(plain)))),
    }[position]()
    x, out = torch.randn(50), torch.empty(50)
    kernel[lambda meta: (triton.cdiv(50, meta["BLOCK"]),)](x, out, 50)
    assert_close(out, x.exp2())
    [decision] = decisions()
    assert decision.winner != "original"
    assert type(original.fn.fn).__name__ == "InterpretedFunction"
    assert bool(original.cache) == (position == "above"), "its findings are the original's too"


def test_liger_cross_entropy_writes_in_place_once_on_first_and_later_launches(timed, monkeypatch):
    module = pytest.importorskip("liger_kernel.ops.cross_entropy")
    logits, target = torch.randn(3, 50), torch.tensor([4, 9, 20])

    def loss_and_gradient():
        x = logits.clone().requires_grad_()
        loss = module.LigerCrossEntropyFunction.apply(x * 1, target, None)[0]
        return loss, torch.autograd.grad(loss, x)

    expected = loss_and_gradient()
    monkeypatch.setattr(
        module, "liger_cross_entropy_kernel", autoselect(module.liger_cross_entropy_kernel)
    )
    assert_close([loss_and_gradient(), loss_and_gradient()], [expected] * 2)
    [decision] = decisions()
    assert decision.winner != "original"


def test_liger_swiglu_never_gets_the_ratio_sigmoid(timed):
    module = pytest.importorskip("liger_kernel.ops.swiglu")
    timed("exp_ratio")
    a, b = torch.randn(2, 2, 64) * 50
    results = []
    for kernel in (module._swiglu_forward_kernel, autoselect(module._swiglu_forward_kernel)):
        results.append(torch.empty_like(a))
        gate = tl.tensor(
            interpreter.TensorHandle(np.array([1.0], np.float32), tl.float32), tl.float32
        )
        kernel[(2,)](a, b, results[-1], 64, gate, n_cols=64, BLOCK_SIZE=64)
    assert_close(*results)
    [decision] = decisions()
    assert "exp_ratio" not in decision.winner and decision.winner != "original"


@triton.jit
def promising(x_pointer, wide_pointer, out, places, n, scale, N: tl.constexpr):
    lanes = tl.arange(0, N)
    x, wide = tl.load(x_pointer + lanes), tl.load(wide_pointer + lanes)
    peak = tl.maximum(x, x + x)  # autoselect: no-nan
    low = tl.minimum(x, x * x)
    tl.store(out + lanes, peak + low + tl.exp2(x * tl.load(scale)))
    unsure = wide % n
    wide = wide * 3 + n  # autoselect: fits-int32
    tl.static_assert(wide.dtype == tl.int64)
    tl.store(places + lanes, wide + unsure + lanes % n)


def test_integer_forms_folded_scales_and_promises_are_candidates(timed):
    timed("vectorised", "derived")
    x, wide, scale = torch.randn(16), torch.arange(-8, 8), torch.tensor([0.3])
    results = []
    for kernel in (promising, autoselect(promising)):
        results.append((torch.empty(16).half(), torch.empty(16, dtype=torch.int64)))
        with configure(budget_s=30):
            kernel[(1,)](x, wide, *results[-1], 5, scale, N=16)
    assert_close(*results)
    [decision] = decisions()
    added = [line[1:].strip() for line in decision.patch.splitlines() if line[:2] == "+ "]
    assert {"wide32 = wide.to(tl.int32)", "else:  # autoselect: keep"} <= set(added)
    assert any("tl.exp(x * (tl.load(scale) * 0.6931471805599453))" in line for line in added)
    tried = [c.status for c in decision.candidates if "maximum#1:fp32=propagating" in c.name]
    assert tried and "rejected" not in tried
    assert outcome(decision, "minimum#1:fp32=propagating").status == "rejected"
