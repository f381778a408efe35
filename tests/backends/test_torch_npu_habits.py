"""What torch_npu does differently from torch, on a stand-in that does it too."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from autoselect import autoselect, decisions, ops, verify
from autoselect.region import tensor_subject
from tests.stand_ins import habits
from tests.stand_ins.queued_cpu import queued_cpu

LAYOUTS = {
    "transposed": lambda: torch.randn(70, 130).T,
    "channels last": lambda: torch.randn(2, 9, 11, 13).permute(0, 3, 1, 2),
}


@pytest.fixture
def device(monkeypatch, kernels_win):
    torch.compiler.reset()
    torch.manual_seed(0)
    return queued_cpu(monkeypatch)


def launching(device, call):
    call()
    before, result = device.api.launches, call()
    assert device.api.launches > before
    return result


@pytest.mark.parametrize("layout", LAYOUTS)
def test_permuted_input_is_right_though_empty_like_is_row_major(device, layout):
    x = LAYOUTS[layout]()
    assert torch.empty_like(x).is_contiguous()
    assert_close(launching(device, lambda: ops.tanh(x)), x.tanh(), check_stride=True)


def test_gradient_is_right_though_the_saved_copy_is_row_major(device):
    def function(x, y):
        return torch.tanh(x + y) * 3  # Eager saves neither operand, so both are cloned.

    leaves = [LAYOUTS["transposed"]().requires_grad_() for _ in range(2)]
    selected, grad = autoselect(function), torch.randn(130, 70)
    gradients = launching(device, lambda: torch.autograd.grad(selected(*leaves), leaves, grad))
    assert_close(gradients, torch.autograd.grad(function(*leaves), leaves, grad))


def test_last_check_sees_a_fault_that_only_the_served_path_has(device, monkeypatch):
    def by_empty_like(launch, form, operands):
        def run(x):
            launch(out := torch.empty_like(x), x)
            return out

        return run

    monkeypatch.setattr(tensor_subject, "into_new_output", by_empty_like)
    x = LAYOUTS["transposed"]()
    assert torch.equal(ops.tanh(x), x.tanh())
    [decision] = decisions()
    assert {candidate.status for candidate in decision.candidates[1:]} == {"rejected"}


def test_last_check_sees_a_fault_that_only_the_served_backward_has(device, monkeypatch):
    monkeypatch.setattr("autoselect.region.backward._with_strides", lambda operand, _: operand)
    leaves = [LAYOUTS["transposed"]().requires_grad_() for _ in range(2)]
    autoselect(lambda x, y: torch.tanh(x + y) * 3)(*leaves)
    [decision] = decisions()
    assert decision.winner == "torch"
    assert any("through autograd" in (c.reason or "") for c in decision.candidates)


@pytest.mark.filterwarnings("ignore:.*verrid.*")
def test_gelu_follows_a_torch_whose_gelu_is_the_tanh_form(device):
    def geglu(x):
        return F.gelu(x) * x

    def spelled_out(x):
        return 0.5 * x * (1 + torch.erf(x * 0.5**0.5))

    x = torch.linspace(-5, 5, 999)
    tanh_form, erf_form = F.gelu(x, approximate="tanh"), F.gelu(x)
    with habits.gelu_is_the_tanh_form():
        assert_close(launching(device, lambda: ops.gelu(x)), tanh_form)
        assert_close(launching(device, lambda: autoselect(lambda v: F.gelu(v))(x)), tanh_form)
        assert_close(launching(device, lambda: autoselect(geglu)(x)), tanh_form * x)
        assert_close(launching(device, lambda: autoselect(spelled_out)(x)), erf_form)
        assert verify(autoselect(geglu), x)
        leaf = x.clone().requires_grad_()
        gradients = [torch.autograd.grad(f(leaf).sum(), leaf) for f in (autoselect(geglu), geglu)]
        assert_close(*gradients)
    assert {decision.keeps_incumbent for decision in decisions()} == {False}


def test_gelu_is_the_erf_form_where_torchs_is_as_under_use_compatible_impl(device):
    x = torch.linspace(-5, 5, 999)
    assert_close(launching(device, lambda: ops.gelu(x)), 0.5 * x * (1 + torch.erf(x * 0.5**0.5)))
    assert [decision.subject for decision in decisions()] == ["gelu"]
