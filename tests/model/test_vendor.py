"""On an NPU, Huawei's fused ops race too, and no gain is claimed over torch alone."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from autoselect import autoselect, decisions, ops
from autoselect.backends.cpu.backend import CpuBackend
from autoselect.tools import report
from tests.launches import gpt2_gelu, rms_norm
from tests.stand_ins import vendor

BF16 = torch.bfloat16


@pytest.fixture
def calls(monkeypatch, every_candidate):
    monkeypatch.setattr(CpuBackend, "kind", "npu")
    return vendor.install(monkeypatch)


def add_and_norm(x, residual, weight):
    total = x + residual
    return rms_norm(total, weight), total


def scores(x, mask, fill=-10000.0):
    return (x * 0.125).masked_fill(mask, fill).softmax(-1)


def swiglu(gate, up):
    return F.silu(gate) * up


ROWS, WEIGHT, SCORES, MASK = (2, 5, 96), (96,), (1, 2, 32, 64), (32, 64)
# name: the vendor's op, the function, and its operands' shapes
LAYERS = {
    "op": ("npu_rms_norm", lambda x, w: F.rms_norm(x, WEIGHT, w, 1e-5), [ROWS, WEIGHT]),
    "written out": ("npu_rms_norm", rms_norm, [ROWS, WEIGHT]),
    "residual": ("npu_add_rms_norm", add_and_norm, [ROWS, ROWS, WEIGHT]),
    "swiglu": ("npu_swiglu", swiglu, [ROWS, ROWS]),
    "gelu": ("npu_gelu", lambda x: F.gelu(x), [ROWS]),
    "gpt2's gelu": ("npu_gelu", gpt2_gelu, [ROWS]),
    "scores": ("npu_scaled_masked_softmax", scores, [SCORES, MASK]),
}


def operands(shapes, dtype=torch.float32):
    return [torch.rand(s) > 0.7 if s == MASK else torch.randn(s).to(dtype) for s in shapes]


def called_by(calls, function, *given):
    function(*given)
    calls.clear()
    return function(*given), [call.name for call in calls]


@pytest.mark.parametrize("layer", LAYERS)
def test_vendors_op_that_is_faster_serves_its_layer(calls, favour, layer):
    name, function, shapes = LAYERS[layer]
    favour(name)
    given = operands(shapes)
    result, called = called_by(calls, autoselect(function), *given)
    assert_close(result, function(*given))
    [decision] = decisions()
    assert (called, decision.winner, decision.settings) == ([name], name, {})
    assert decision.outcome(name).origin == "implementation"


@pytest.mark.parametrize("layer", ["op", "written out", "swiglu", "gelu", "scores"])
def test_vendors_gradient_trains_and_eager_gives_the_second_derivative(calls, favour, layer):
    name, function, shapes = LAYERS[layer]
    favour(name)
    given = [x.requires_grad_(x.is_floating_point()) for x in operands(shapes)]
    leaves, grad = [x for x in given if x.requires_grad], torch.randn(shapes[0])

    def derivatives(each):
        first = torch.autograd.grad(each(*given), leaves, grad)
        [slope, *_] = torch.autograd.grad(each(*given), leaves, grad, create_graph=True)
        return first, torch.autograd.grad(slope.square().sum(), leaves)

    selected = autoselect(function)
    assert called_by(calls, selected, *given)[1] == [name]
    assert_close(derivatives(selected), derivatives(function), rtol=1e-4, atol=1e-4)
    assert all(slope.is_contiguous() for slope in derivatives(selected)[0])


def test_kernel_that_wins_is_reported_over_the_vendors_op(calls, favour):
    favour("quotient")
    autoselect(swiglu)(*operands([ROWS, ROWS], BF16))
    [decision] = decisions()
    assert (decision.winner, decision.speedup) == ("silu=quotient", 16)
    assert (decision.baseline, decision.speedup_over_baseline) == ("npu_swiglu", 8)
    for format in ("table", "md", "html"):
        assert "8.00x over npu_swiglu" in report.render([decision], format)
    assert "<b>8.00x</b>best" in report.render([decision], "html")


def test_kernel_that_only_ties_with_the_vendors_op_does_not_win(calls):
    ops.rms_norm(torch.randn(ROWS), WEIGHT)
    assert decisions()[0].winner == "npu_rms_norm"


@pytest.mark.parametrize("fill", [-torch.inf, -1e9])
def test_rejected_vendors_op_is_still_the_baseline(calls, favour, fill):
    favour("npu_scaled_masked_softmax")
    autoselect(lambda x, mask: scores(x, mask, fill), dynamic=False)(*operands([SCORES, MASK]))
    [decision] = decisions()
    assert decision.outcome("npu_scaled_masked_softmax").status == "rejected"
    assert (decision.baseline, decision.speedup_over_baseline) == (
        "npu_scaled_masked_softmax",
        0.125,
    )


def test_shape_past_its_limits_gets_a_kernel_though_it_shares_the_bucket(calls, favour):
    favour("npu_scaled_masked_softmax")
    selected = autoselect(scores, dynamic=False)
    selected(*operands([SCORES, MASK]))
    x, mask = torch.randn(1, 2, 31, 63), torch.rand(31, 63) > 0.7
    result, called = called_by(calls, selected, x, mask)
    assert_close(result, scores(x, mask))
    assert not called and decisions()[1].winner.startswith("softmax=")


def test_halves_of_one_tensor_reach_swiglu_without_a_copy(calls, favour):
    favour("npu_swiglu")
    both, selected = torch.randn(7, 128), autoselect(swiglu)
    for gate, up, is_whole in [(*both.chunk(2, -1), True), (*both.chunk(2, -1)[::-1], False)]:
        assert_close(called_by(calls, selected, gate, up)[0], swiglu(gate, up))
        assert (calls[0].args[0].data_ptr() == both.data_ptr()) == is_whole


def test_vendors_ops_are_not_offered_on_another_device(monkeypatch):
    calls = vendor.install(monkeypatch)
    ops.rms_norm(torch.randn(ROWS), WEIGHT)
    assert not calls and "beside" not in decisions()[0].size
