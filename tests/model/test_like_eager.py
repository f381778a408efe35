"""The user's own code is the authority, whether a kernel or torch wins the race."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import fx, nn
from torch.testing import assert_close

from autoselect import AutoselectWarning, autoselect, configure, decisions, ops
from autoselect.model.normalising import normalise
from autoselect.region import torch_calls
from autoselect.selection import race
from tests import scripted

HALVES = [torch.float16, torch.bfloat16]


@pytest.fixture(params=["a kernel wins", "torch wins"])
def either_winner(request, favour):
    torch_wins = request.param == "torch wins"
    favour(*["torch"] * torch_wins)
    yield
    assert any(decision.speedup for decision in decisions())
    assert all((d.winner == "torch") == torch_wins for d in decisions() if d.speedup)


def gradients(function, *operands):
    leaves = [x.detach().clone().requires_grad_() for x in operands]
    result = function(*leaves)
    return torch.autograd.grad(result, leaves, torch.ones_like(result))


def test_sites_that_share_a_decision_each_fall_back_to_their_own_code(either_winner):
    rows, cube = torch.randn(6, 40), torch.randn(3, 2, 40)
    for function, x in [
        (lambda v: F.normalize(v, dim=1), rows),
        (lambda v: F.normalize(v, dim=2), cube),
        (lambda v: F.rms_norm(v, (40,), eps=1e-6), rows),
        (lambda v: F.rms_norm(v, (36,), eps=1e-6), rows[:, :36].clone()),
    ]:
        assert_close(autoselect(function)(x), function(x))
    assert len(decisions()) == 2


@pytest.mark.parametrize("read", [torch.clone, lambda v: v @ v.T, lambda v: v + 1])
def test_read_of_an_alias_sees_the_write_before_it(read, either_winner):
    def function(x, alias):
        x.mul_(3)
        seen = read(alias)
        return x.tanh_(), seen

    ours, theirs = torch.ones(4, 9), torch.ones(4, 9)
    assert_close(autoselect(function)(ours, ours[:2]), function(theirs, theirs[:2]))


@pytest.mark.parametrize("trains", [False, True])
def test_misread_op_is_caught_by_the_gate(trains, monkeypatch):
    monkeypatch.setattr(ops.log._definition, "aliases", ("log", "log2"))
    x = (torch.rand(999) + 2).requires_grad_(trains)
    assert torch.equal(autoselect(lambda v: v.log2() * 3)(x), x.log2() * 3)
    [decision] = decisions()
    assert {c.status for c in decision.candidates[1:]} == {"rejected"}


def test_misread_lone_op_does_not_borrow_the_other_ops_kernel(monkeypatch):
    monkeypatch.setattr(ops.log._definition, "aliases", ("log", "log2"))
    x = torch.rand(999) + 2
    ops.log(x)
    assert torch.equal(autoselect(lambda v: v.log2())(x), x.log2())


def test_misread_site_does_not_run_the_kernel_of_the_site_that_it_resembles(monkeypatch):
    monkeypatch.setattr(torch_calls.graph, "name", _reading("log2", "log"))
    x = torch.rand(999) + 2
    autoselect(lambda v: v.log() * 5)(x)
    with pytest.warns(AutoselectWarning, match="runs unchanged at"):
        assert torch.equal(autoselect(lambda v: v.log2() * 5)(x), x.log2() * 5)


def _reading(written, read, name=torch_calls.graph.name):
    return lambda node: read if name(node) == written else name(node)


@pytest.mark.parametrize(
    "operands",
    [
        lambda: (torch.randn(9, 7).T, torch.randn(7, 1)),
        lambda: (torch.randn(7, 1), torch.randn(9, 7).T),
        lambda: (torch.randn(1).expand(7, 9), torch.randn(9, 7).T),
        lambda: (torch.randn(2, 1, 3, 3).to(memory_format=torch.channels_last), torch.randn(())),
    ],
)
def test_result_has_eagers_strides(operands, either_winner):
    def function(x, y):
        return torch.sigmoid(x * y) * 2

    given = operands()
    assert_close(autoselect(function)(*given), function(*given), check_stride=True)


@pytest.mark.parametrize("dtype", [torch.float32, *HALVES], ids=str)
def test_product_is_not_contracted_into_the_next_step(dtype, either_winner):
    x = (torch.rand(999) + 1).to(dtype)
    assert not autoselect(lambda v, square: (v * v - square).sqrt())(x, x * x).any()


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x * 0.3).clamp(max=0.3).exp(),
        lambda x: torch.relu(x * 0.7 - 0.7) * 2,
        lambda x: torch.where(x >= 1.001, x.exp(), 0),
    ],
)
def test_kink_sees_what_eager_rounded(function, dtype, either_winner):
    x = torch.ones(99, dtype=dtype)
    assert_close(gradients(autoselect(function), x), gradients(function, x))


def test_what_eager_does_not_save_may_be_overwritten(either_winner):
    def gradient(function):
        leaf = torch.linspace(-2, 2, 99, requires_grad=True)
        x = leaf.clone()
        result = function(x)
        x.zero_(), result.add_(1)
        return torch.autograd.grad(result.sum(), leaf)

    def function(x):
        return torch.tanh(x * 2) + 1

    assert_close(gradient(autoselect(function)), gradient(function))


def test_what_eager_saves_may_not_be_overwritten(either_winner):
    result = autoselect(lambda x: torch.exp(x * 2))(torch.randn(99, requires_grad=True))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.add_(1).sum().backward()


@pytest.mark.parametrize("size", [1e-8, 1e5], ids=["terms underflow", "terms overflow"])
def test_gradient_of_a_broadcast_is_summed_before_it_is_narrowed(size, either_winner):
    def function(x, weight):
        return x.abs() * weight * x.sign()

    x, weight = torch.full((2048, 16), size), torch.ones(16, dtype=torch.float16)
    x[::2] *= -1 if size > 1 else 1
    assert_close(gradients(autoselect(function), x, weight), gradients(function, x, weight))


def test_slack_of_an_op_is_not_magnified_on_data_of_another_size(favour):
    favour("one_minus_ratio")
    selected = autoselect(lambda x: 1e4 * torch.tanh(x / 1e4))
    selected(torch.randn(999) * 1e4)
    small = torch.full((999,), 1e-4)
    assert_close(selected(small), small, rtol=1e-5, atol=0)
    assert decisions()[0].winner != "torch"


def test_abs_of_zero_is_positive(favour):
    favour("max_negated")
    zeros = torch.tensor([0.0, -0.0] * 50)
    assert not ops.abs(zeros).signbit().any()
    assert not autoselect(lambda x: torch.exp(-1 / x.abs()))(zeros).any()
    assert {decision.winner != "torch" for decision in decisions()} == {True}


def test_nan_gradient_passes_through_abs_at_zero(either_winner):
    [gradient] = gradients(autoselect(lambda x: x.abs() * math.inf), torch.zeros(99))
    assert gradient.isnan().all()


def test_in_place_region_refuses_an_inference_tensor_as_eager_does(either_winner):
    selected = autoselect(lambda x: x.mul_(2).tanh_())
    selected(torch.randn(99))
    with torch.inference_mode():
        x = torch.randn(99)
    with pytest.raises(RuntimeError, match="inference tensor"):
        selected(x)


@pytest.mark.usefixtures("every_candidate")
def test_in_place_region_is_always_timed_on_fresh_data(monkeypatch):
    smallest = []

    def clock(candidate, calls):
        smallest.append(min(float(candidate.run().abs().max()) for _ in range(30)))
        return scripted.clock()(candidate, calls)

    monkeypatch.setattr(race, "wall_clock", clock)
    autoselect(lambda x: x.mul_(0.1).tanh_())(torch.randn(99))
    assert min(smallest) > 0.01


def test_work_on_in_place_steps_grows_with_their_number_and_no_faster(monkeypatch):
    def edits(steps):
        def capture(module, inputs):
            made = []
            with monkeypatch.context() as patch:
                for name in ("replace_input_with", "replace_all_uses_with"):
                    real = getattr(fx.Node, name)
                    patch.setattr(
                        fx.Node, name, lambda *a, f=real, **k: made.append(1) or f(*a, **k)
                    )
                normalise(module.graph)
            counts.append(len(made))
            return module.forward

        def function(x):
            for _ in range(steps):
                x.tanh_()
            return x

        counts = []
        torch.compiler.reset()
        torch.compile(function, backend=capture)(torch.randn(9))
        return counts[0]

    assert 0 < edits(200) <= 201


class Gate(nn.Module):
    def forward(self, x):
        return F.silu(x) * 2


@autoselect
class DecoratedGate(Gate):
    def forward(self, x):
        return F.silu(x) * 2


@autoselect
def gate(x):
    return F.silu(x) * 2


class CallsGate(nn.Module):
    def forward(self, x):
        return gate(x)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("convert", ["export", "script"])
@pytest.mark.parametrize(
    "make",
    [
        lambda: autoselect(Gate()),
        lambda: autoselect(nn.Sequential(Gate())),
        lambda: nn.Sequential(autoselect(Gate())),
        DecoratedGate,
        CallsGate,
    ],
    ids=["instance", "container", "child", "class", "function"],
)
def test_export_and_torchscript_take_the_original_and_leave_it_selected(make, convert):
    model, x = make(), torch.randn(3, 40)
    if convert == "script":
        converted = torch.jit.script(model)
    else:
        converted = torch.export.export(model, (x,)).module()
    with configure(mode="off"):
        assert_close(converted(x), F.silu(x) * 2)
    assert_close(model(x), F.silu(x) * 2)
    assert decisions()[0].winner != "torch"


@pytest.mark.parametrize("default", HALVES, ids=str)
def test_default_dtype_does_not_round_a_float32_threshold(default, either_winner):
    def function(x):
        return torch.where(x > 20.3, x.relu(), 0.0)

    x = torch.linspace(20.2, 20.4, 512)
    torch.set_default_dtype(default)
    try:
        assert torch.equal(autoselect(function)(x), function(x))
    finally:
        torch.set_default_dtype(torch.float32)
