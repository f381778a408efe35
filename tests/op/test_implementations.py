"""A torch function in the gate and the race."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import triton
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from autoselect import AutoselectWarning, Op, autoselect, configure, decisions, ops, warm
from autoselect.runtime.dispatcher import forget_all_plans
from autoselect.selection import race, resolution
from autoselect.selection.store import bundle

pytestmark = pytest.mark.usefixtures("kernels_win")


@pytest.fixture(autouse=True)
def built_in_ops_are_left_as_they_were():
    yield
    for name in ops.__all__:
        getattr(ops, name)._definition.implementations.clear()


def registered(op, function, **options):
    """Under the name `mine`. Gives the list of its calls' arguments."""
    calls = []

    @op.implementation(**options)
    def mine(*arguments):
        calls.append(arguments)
        return function(*arguments)

    return calls


def serves(calls, call):
    call()
    calls.clear()
    result = call()
    assert len(calls) == 1
    return result


def test_wrong_one_is_rejected_and_a_quicker_right_one_wins(favour):
    favour("overflowing", "right")

    @ops.sigmoid.implementation
    def overflowing(x):
        return x.exp() / (1 + x.exp())

    @ops.sigmoid.implementation
    def right(x):
        return torch.special.expit(x)

    x = torch.tensor([-1.0, 100.0])
    assert_close(ops.sigmoid(x), x.sigmoid())
    [decision] = decisions()
    assert (decision.winner, decision.baseline) == ("right", None)
    assert decision.outcome("overflowing").reason == "NaN at x=88.75, expected 1"


BUFFER = torch.empty(2**21)
UNLIKE_THE_OP = {
    "writes into an argument": lambda x: x.tanh_(),
    "another dtype": lambda x: x.double().tanh(),
    "the same memory": lambda x: torch.tanh(x, out=BUFFER[: x.numel()].view(x.shape)),
    "not return a tensor": lambda x: x.tanh().numpy(),
    "another shape": lambda x: x.tanh().flatten(),
    "ZeroDivisionError": lambda x: 1 / 0,
}


@pytest.mark.parametrize("fault", UNLIKE_THE_OP)
def test_one_that_behaves_unlike_the_op_never_serves(favour, fault):
    favour("mine")
    registered(ops.tanh, UNLIKE_THE_OP[fault])
    x = torch.randn(8, 9)
    before = x.clone()
    assert_close(ops.tanh(x), before.tanh())
    [decision] = decisions()
    assert decision.winner != "mine" and fault in decision.outcome("mine").reason
    assert torch.equal(x, before)


def test_one_that_is_wrong_only_for_other_strides_is_not_used_for_them():
    calls = registered(ops.tanh, lambda x: x.as_strided((x.numel(),), (1,)).tanh().view(x.shape))
    x = torch.randn(8, 9)
    serves(calls, lambda: ops.tanh(x))
    with pytest.warns(AutoselectWarning, match="mine is not used for some shapes or strides"):
        ops.tanh(torch.zeros(8, 9).T)
    assert_close(ops.tanh(x.T), x.T.tanh())


def test_write_through_a_pointer_is_noticed():
    def through_numpy(x):
        np.abs(x.numpy(), out=x.numpy())
        return x.cos()

    registered(ops.cos, through_numpy)
    ops.cos(x := -torch.ones(9))
    assert x.max() < 0 and "writes into an argument" in decisions()[0].outcome("mine").reason


def test_result_is_no_view_and_needs_no_gradient_of_its_own():
    one = torch.ones((), requires_grad=True)
    calls = registered(ops.exp, lambda x: (x.reshape(-1).exp() * one).view(x.shape))
    result = serves(calls, lambda: ops.exp(torch.randn(3, 4)))
    assert not result.requires_grad and result.detach_() is result


def test_number_that_it_ignores_cannot_change_later():
    def norm(x, weight, eps):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps) * weight

    registered(ops.rms_norm, lambda x, weight, eps: F.rms_norm(x, x.shape[-1:], weight, 1e-6))
    selected, given = autoselect(norm, dynamic=True), (torch.randn(8, 24), torch.randn(24))
    for eps in (1e-6, 1.0):
        assert_close(selected(*given, eps), norm(*given, eps))
    assert "other values of a number" in decisions()[0].outcome("mine").reason


def test_result_gets_the_strides_that_torch_gives():
    calls, x = registered(ops.tanh, lambda x: x.contiguous().tanh()), torch.randn(8, 9).T
    assert_close(serves(calls, lambda: ops.tanh(x)), x.tanh(), check_stride=True)


def test_it_gets_the_ops_parameters_and_none_for_an_absent_weight():
    calls = registered(
        ops.layer_norm, lambda x, w, b, eps: F.layer_norm(x, x.shape[-1:], w, b, eps)
    )
    x, bias = torch.randn(3, 4, 24), torch.randn(24)
    result = serves(calls, lambda: ops.layer_norm(x, (24,), bias=bias, eps=1e-3))
    assert_close(result, F.layer_norm(x, (24,), bias=bias, eps=1e-3))
    assert calls == [(x, None, bias, 1e-3)]


@pytest.mark.parametrize("op", ["tanh", "softmax"])
def test_it_is_only_ever_called_where_its_when_allows(op):
    def picky(x):
        assert x.shape == (16, 48)
        return x.tanh() if op == "tanh" else x.softmax(-1)

    calls = registered(getattr(ops, op), picky, when=lambda x: x.shape == (16, 48))
    call = ops.tanh if op == "tanh" else lambda x: ops.softmax(x, -1)
    serves(calls, lambda: call(torch.randn(16, 48)))
    call(torch.randn(15, 48))
    assert len(calls) == 1 and decisions()[1].winner not in ("mine", "torch")


def test_one_that_calls_its_own_op_runs_torch_there():
    calls, x = registered(ops.tanh, lambda x: ops.tanh(x)), torch.randn(9)
    assert torch.equal(serves(calls, lambda: ops.tanh(x)), x.tanh())


def test_failure_while_serving_runs_torch_and_warns():
    state, x = {"divisor": 1}, torch.randn(9)
    calls = registered(ops.tanh, lambda x: x.tanh() * (1 / state["divisor"]))
    serves(calls, lambda: ops.tanh(x))
    state["divisor"] = 0
    with pytest.warns(AutoselectWarning, match="ZeroDivisionError"):
        assert torch.equal(ops.tanh(x), x.tanh())


def test_it_serves_a_users_op_that_cannot_be_traced_also_in_decorated_code():
    bessel, x = Op("bessel", torch.special.i0e), torch.randn(99)
    calls = registered(bessel, lambda x: torch.special.i0e(x.abs()))
    assert_close(serves(calls, lambda: bessel(x)), torch.special.i0e(x))
    selected = autoselect(lambda x: bessel(x))
    assert_close(serves(calls, lambda: selected(x)), torch.special.i0e(x))


def with_backward(forward, backward):
    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return forward(x)

        @staticmethod
        def backward(ctx, grad):
            return backward(grad, *ctx.saved_tensors)

    return Function.apply


def as_if_dense(x):
    return x.as_strided((x.numel(),), (1,)).view(x.shape)


BAD_GRADIENTS = {
    "in its gradient": with_backward(torch.sin, lambda grad, x: grad * x.cos() / 2),
    "has no gradient": lambda x: x.detach().sin(),
    "is not the original's": with_backward(torch.sin, lambda grad, x: grad * as_if_dense(x).cos()),
    "it raises RuntimeError": with_backward(
        torch.sin, lambda g, x: g * x.view(-1).cos().view_as(g)
    ),
    "overwrites the incoming": with_backward(torch.sin, lambda grad, x: grad.mul_(x.cos())),
}


@pytest.mark.parametrize("reason", BAD_GRADIENTS)
def test_wrong_or_absent_gradient_keeps_it_out_of_training_alone(reason):
    calls, x = registered(ops.sin, BAD_GRADIENTS[reason]), torch.randn(8, 9).T
    serves(calls, lambda: ops.sin(x))
    [slope] = torch.autograd.grad(ops.sin(x.requires_grad_()) + x, x, torch.ones(9, 8))
    assert_close(slope, x.cos() + 1)
    assert reason in decisions()[1].outcome("mine").reason


def test_gradient_that_is_a_little_wrong_at_the_callers_shape_alone_keeps_it_out():
    def backward(grad, x):
        return grad * x.cos() * (0.98 if x.shape == (37, 3) else 1)

    registered(ops.sin, with_backward(torch.sin, backward))
    x = torch.randn(37, 3, requires_grad=True)
    assert_close(torch.autograd.grad(ops.sin(x).sum(), x)[0], x.cos())
    assert "is not the original's" in decisions()[0].outcome("mine").reason


def test_gradient_may_be_better_than_torchs_own_sum_over_many_rows():
    def in_float32(x, weight, bias, eps):
        return F.layer_norm(x.float(), x.shape[-1:], weight.float(), bias.float(), eps).to(x.dtype)

    calls = registered(ops.layer_norm, in_float32)
    sizes = (2**14, 64), (64,), (64,)
    x, *affine = (torch.randn(size, dtype=torch.bfloat16, requires_grad=True) for size in sizes)
    assert serves(calls, lambda: ops.layer_norm(x, (64,), *affine)).requires_grad


def test_its_backward_pass_adds_nothing_to_a_gradient_that_is_differentiated_again():
    calls = registered(ops.sqrt, with_backward(torch.sqrt, lambda grad, x: grad / (2 * x.sqrt())))
    x = torch.tensor([0.0, 4.0], requires_grad=True)
    result = serves(calls, lambda: ops.sqrt(x))
    assert torch.autograd.grad(result.sum(), x, create_graph=True)[0].tolist() == [torch.inf, 0.25]


def test_operand_that_only_it_saves_may_be_overwritten_and_checkpoints_work():
    calls = registered(ops.sqrt, lambda x: x.abs().sqrt().where(x > 0, x.sqrt()))
    leaf = torch.rand(99).add(1).requires_grad_()

    def slope(function):
        result = function(x := leaf * 1)
        x.zero_()
        return torch.autograd.grad(result.sum(), leaf)[0]

    assert_close(serves(calls, lambda: slope(ops.sqrt)), slope(torch.sqrt))
    checkpointed = checkpoint(ops.sqrt, leaf, use_reentrant=False)
    assert_close(torch.autograd.grad(checkpointed.sum(), leaf)[0], slope(torch.sqrt))


def test_bundled_winner_is_not_raced_but_is_gated_again(tmp_path, monkeypatch):
    class Library:
        factor = 1.0

    calls, x = registered(ops.tanh, lambda x: x.tanh() * Library.factor), torch.randn(64)
    (tmp_path / "b.json").write_text(bundle.to_text(warm("tanh", "fp32", [64], progress=False)))
    monkeypatch.setattr(race, "wall_clock", lambda *_: pytest.fail("it was timed"))
    with configure(mode="frozen", bundles=tmp_path / "b.json", cache_dir=tmp_path / "other"):
        serves(calls, lambda: ops.tanh(x))
        Library.factor = 2.0
        monkeypatch.setattr(resolution, "_in_memory", {})
        forget_all_plans()
        with pytest.warns(AutoselectWarning, match="runs unchanged"):
            assert torch.equal(ops.tanh(x), x.tanh())


def test_edited_one_is_a_new_key():
    for factor in (1.0, 2.0):

        @ops.tanh.implementation
        def mine(x, factor=factor):
            return x.tanh() * factor

        ops.tanh(torch.randn(9))
    assert [decision.outcome("mine").status for decision in decisions()] == ["won", "rejected"]


def test_bad_registration_names_its_cause():
    def builtin(x):
        return x

    with pytest.raises(ValueError, match="already has a candidate named 'builtin'"):
        ops.sigmoid.implementation(builtin)
    with pytest.raises(ValueError, match="unknown device 'gpu'"):
        ops.sigmoid.implementation(device="gpu")
    with pytest.raises(ValueError, match="needs a name"):
        ops.sigmoid.implementation(lambda x: x)
    with pytest.raises(TypeError, match="is a variant"):
        ops.sigmoid.implementation(triton.jit(builtin))
