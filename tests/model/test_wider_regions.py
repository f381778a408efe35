"""Regions with row ops, several results or reductions, masks, and any outer strides."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from autoselect import autoselect, configure, decisions
from autoselect.backends.cpu.backend import CpuKernel
from autoselect.runtime.dispatcher import forget_all_plans
from tests.launches import rms_norm


@pytest.fixture
def launches(monkeypatch):
    """The outputs that each kernel launch wrote."""
    seen, bind = [], CpuKernel.bind

    def counting(kernel, layout, settings):
        launch, outputs = bind(kernel, layout, settings), len(kernel._program.output_dtypes)
        return lambda *arguments: seen.append(outputs) or launch(*arguments)

    monkeypatch.setattr(CpuKernel, "bind", counting)
    return seen


def noise(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def heads():
    return noise(2, 7, 3, 40).transpose(1, 2)


def add_and_norm(x, residual, weight):
    hidden = x + residual
    return rms_norm(hidden, weight), hidden


def attention(scores, mask):
    return F.softmax(scores * 0.125 + mask, dim=-1, dtype=torch.float32).to(scores.dtype)


def written_layer_norm(x, weight):
    variance = x.var(-1, keepdim=True, unbiased=False)
    return (x - x.mean(-1, keepdim=True)) / torch.sqrt(variance + 1e-5) * weight


def written_softmax(x):
    e = (x - x.amax(-1, keepdim=True)).exp()
    return e / e.sum(-1, keepdim=True)


def causal(size):
    return torch.ones(size, size, dtype=torch.bool).triu(1)


ONE_KERNEL = {
    "attention": (attention, lambda: [noise(2, 3, 9, 40), noise(2, 1, 9, 50)[..., :40]]),
    "masked": (
        lambda x, m: x.masked_fill(m, -math.inf).log_softmax(-1),
        lambda: [noise(2, 3, 40, 40), causal(40)],
    ),
    "norm of heads": (lambda x, w: F.layer_norm(x, (40,), w), lambda: [heads(), noise(40)]),
    "written norm of heads": (rms_norm, lambda: [heads()[:, :2], noise(40)]),
    "add and layer_norm": (
        lambda x, y, w, b: F.layer_norm(x + y, (40,), w, b, 1e-12),
        lambda: [noise(9, 40), noise(9, 40).flip(0), noise(40), noise(40).flip(0)],
    ),
    "rms_norm and gate": (
        lambda x, g: F.rms_norm(x, (40,), eps=1e-6) * F.silu(g),
        lambda: [noise(9, 40), noise(9, 40).flip(0)],
    ),
    "written layer_norm": (written_layer_norm, lambda: [noise(9, 40), noise(40)]),
    "written softmax": (written_softmax, lambda: [noise(9, 40)]),
    "by channel": (lambda x, s: F.mish(x * s), lambda: [noise(2, 5, 6, 6), noise(5, 1, 1)]),
    "leaky": (lambda x: F.leaky_relu(x * 2, 0.2).tanh() * F.hardswish(x * 3), lambda: [noise(99)]),
    "waves": (lambda x: torch.sigmoid(x.sin() * 2) * (x * 3).cos(), lambda: [noise(99) * 5000]),
    "powers": (
        lambda x, y: (x.abs() + 0.1) ** 1.5 * 1.7**y + (x.abs() + 1) ** y + x**5,
        lambda: [noise(99), noise(99).flip(0)],
    ),
    "activations": (
        lambda x: F.softplus(x, 2, 3) * torch.erf(x) + torch.log1p(x * x) * torch.expm1(x),
        lambda: [noise(99)],
    ),
}


@pytest.mark.parametrize("name", ONE_KERNEL)
def test_one_kernel_each_way_gives_eagers_values_strides_and_gradients(name, launches):
    function, make = ONE_KERNEL[name]
    operands = [x.requires_grad_(x.is_floating_point()) for x in make()]
    leaves = [x for x in operands if x.requires_grad]
    selected, expected = autoselect(function), function(*operands)
    grad = noise(*expected.shape) * expected.isfinite()
    with configure(budget_s=1e-3):
        selected(*operands)
    launches.clear()
    result = selected(*operands)
    assert_close(result, expected, check_stride=True, rtol=1e-4, atol=1e-5)
    gradients = [torch.autograd.grad(y, leaves, grad) for y in (result, expected)]
    assert_close(*gradients, rtol=1e-4, atol=1e-4)
    assert launches == [1, len(leaves)]
    assert len(decisions()) == 1 and "reordered" not in decisions()[0].size


@pytest.mark.parametrize("name", ["attention", "masked", "add and layer_norm"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_types_are_fused_too(name, dtype):
    function, make = ONE_KERNEL[name]
    operands = [x.to(dtype) if x.is_floating_point() else x for x in make()]
    assert_close(autoselect(function)(*operands), function(*operands), rtol=0.02, atol=1e-3)
    assert [decision.winner != "torch" for decision in decisions()] == [True]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_residual_add_and_its_norm_are_one_kernel_with_two_results(dtype):
    operands = [noise(*shape, dtype=dtype) for shape in [(2, 9, 40), (1, 9, 40), (40,)]]
    selected, expected = autoselect(add_and_norm), add_and_norm(*operands)
    for _ in range(3):  # The third takes the native warm path.
        normed, hidden = selected(*operands)
        assert torch.equal(hidden, expected[1])
        assert_close(normed, expected[0])
    [decision] = decisions()
    assert decision.winner != "torch" and "x0 + x1" in decision.subject


def test_step_that_is_read_before_the_region_ends_stays_outside_it():
    def function(x):
        hidden = x + 1
        total = torch.cat([hidden, hidden])
        return hidden.tanh() * 2, total

    assert_close(autoselect(function)(noise(99)), function(noise(99)))
    assert [decision.subject for decision in decisions()] == ["tanh(x0) * 2.0"]


def test_gradient_of_a_step_that_is_also_returned_has_the_part_through_the_region():
    def gradient_of_hidden(function):
        x = noise(9, 40).requires_grad_()
        normed, hidden = function(x, x.flip(0), noise(40))
        return torch.autograd.grad((normed * noise(9, 40)).sum() + hidden.sum(), hidden)

    assert_close(gradient_of_hidden(autoselect(add_and_norm)), gradient_of_hidden(add_and_norm))
    assert decisions()[0].winner != "torch"


def test_decision_for_the_norm_alone_serves_where_the_wider_region_has_none(launches):
    operands = [noise(9, 40), noise(9, 40).flip(0), noise(40)]
    autoselect(rms_norm)(*operands[1:])
    forget_all_plans()
    launches.clear()
    with configure(mode="frozen"):
        assert_close(autoselect(add_and_norm)(*operands), add_and_norm(*operands))
    assert launches == [1]


def test_variance_of_a_constant_row_or_one_far_from_zero_is_eagers():
    def function(x):
        return x * torch.rsqrt(x.var(-1, keepdim=True) + 1e-12)

    selected = autoselect(function)
    for x in (noise(4, 60), torch.full((4, 60), 1000.1), noise(4, 60) + 1e6):
        assert_close(selected(x), function(x), rtol=1e-5, atol=0)
    assert [decision.winner != "torch" for decision in decisions()] == [True]


def test_spelled_out_sigmoid_keeps_its_slope_where_its_value_has_rounded_to_one():
    x = torch.tensor([-3.0, 20, 35], requires_grad=True)
    result = autoselect(lambda v: 1 / (1 + torch.exp(-v)))(x)
    assert "autoselect::" in result.grad_fn.name()
    slope = torch.sigmoid(x) * torch.sigmoid(-x)
    assert_close(torch.autograd.grad(result.sum(), x)[0], slope, rtol=1e-5, atol=0)


def test_gradient_of_relu_can_be_differentiated_again_though_that_gives_zero():
    x = noise(99).requires_grad_()
    result = autoselect(lambda v: torch.relu(v + 1))(x)
    [first] = torch.autograd.grad(result.sum(), x, create_graph=True)
    assert "autoselect::" in result.grad_fn.name()
    assert not torch.autograd.grad(first.sum(), x)[0].any()


def test_lone_softmax_shares_its_decision_with_the_op():
    x = noise(2, 9, 40)
    assert_close(autoselect(torch.nn.Softmax(dim=2))(x), x.softmax(2))
    assert [(d.subject, d.kind) for d in decisions()] == [("softmax", "op")]


def test_softmax_over_another_dimension_is_left_alone():
    x = noise(40, 40)
    assert torch.equal(autoselect(lambda v: v.softmax(0))(x), x.softmax(0))
    assert decisions() == []


@pytest.mark.parametrize("exponent", [1.5, 5, -3, 0, 1, -0.25, math.inf])
def test_power_has_torchs_value_at_zero_infinity_and_below_zero(exponent):
    def function(x):
        return x.abs() + x**exponent

    x = torch.tensor([0.0, -0.0, 1, -1, 2, -2, 0.3, math.inf, -math.inf, math.nan])
    assert_close(autoselect(function)(x), function(x), equal_nan=True)
    assert decisions()[0].winner != "torch"
