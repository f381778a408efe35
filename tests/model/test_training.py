import copy
from contextlib import nullcontext

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.testing import assert_close
from torch.utils.checkpoint import CheckpointError, checkpoint

from autoselect import AutoselectWarning, autoselect, configure, decisions
from autoselect.backends.cpu.backend import CpuBackend
from autoselect.runtime import dispatcher
from examples.train import train_step, transformer
from tests.catalogue import CATALOGUE, operands_for
from tests.launches import REGIONS, region_operands
from tests.model.layers import watched
from tests.processes import forked, script


def gradients(function, operands, second=False):
    result = function(*operands)
    weights = torch.linspace(-1, 2, result.numel()).view(result.shape)
    first = torch.autograd.grad((result * weights).sum(), operands, create_graph=second)
    if second:
        return torch.autograd.grad(
            sum((g**2).sum() for g in first), operands, materialize_grads=True
        )
    return first


def assert_fused():
    assert decisions()
    assert all("gradient" in d.subject and d.winner != "torch" for d in decisions())


@pytest.mark.parametrize("name", CATALOGUE)
@pytest.mark.usefixtures("every_candidate")
@pytest.mark.slow
def test_gradient_of_each_op_in_a_region_matches_eager(name):
    op = CATALOGUE[name][0]

    def function(x, *others):
        return op(x if name in ("sqrt", "rsqrt", "log", "log2", "log10") else x - 1.5, *others) * x

    operands = [x.requires_grad_() for x in operands_for(name, (9, 40))]
    assert_close(gradients(autoselect(function), operands), gradients(function, operands))
    assert_fused()


@pytest.mark.parametrize("name", REGIONS)
def test_first_and_second_derivatives_of_broadcasts_and_sums_match_eager(name):
    function, operands = REGIONS[name][0], region_operands(name, torch.float32, True)
    selected = autoselect(function)
    for second in (False, True):
        assert_close(
            *(gradients(f, operands, second) for f in (selected, function)), rtol=2e-4, atol=1e-4
        )
    assert_fused()


@pytest.mark.parametrize("op", [torch.tanh, torch.sigmoid])
def test_gradient_is_zero_and_not_nan_at_saturation(op, favour):
    favour("one_minus_ratio", "polynomial")
    x = torch.tensor([-100.0, -50, 50, 100], requires_grad=True)
    autoselect(lambda x: op(x) * 2)(x).sum().backward()
    assert_close(x.grad, torch.zeros(4), rtol=0, atol=1e-20)
    assert_fused()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.normalize(x, dim=-1),
        lambda x: x * x.norm(dim=-1, keepdim=True),
        lambda x: F.rms_norm(x, (9,), eps=1e-6),
        lambda x: x.exp() * (x > 0),
        lambda x: x.abs().clamp(min=0) + x.relu(),
    ],
)
def test_gradient_at_a_row_of_zeros_matches_eager(function):
    x = torch.randn(4, 9).index_fill(0, torch.tensor(1), 0).requires_grad_()
    assert_close(
        gradients(autoselect(function), [x]), gradients(function, [x]), rtol=1e-4, atol=1e-5
    )
    assert_fused()


def test_input_that_eager_does_not_save_may_be_overwritten_before_backward():
    leaf = torch.randn(50, requires_grad=True)
    x = leaf * 1
    result = autoselect(lambda x: torch.sigmoid(x) * 3)(x)
    x.zero_()
    result.sum().backward()
    assert_close(leaf.grad, 3 * leaf.sigmoid() * (1 - leaf.sigmoid()))
    assert_fused()


class Layer(nn.Module):
    def __init__(self, reentrant=None):
        super().__init__()
        self.linear, self.reentrant = nn.Linear(16, 32), reentrant

    def inner(self, x):
        gate, value = self.linear(x).chunk(2, -1)
        return F.dropout(F.silu(gate) * value, 0.2)

    def forward(self, x):
        if self.reentrant is None:
            return self.inner(x)
        return checkpoint(self.inner, x, use_reentrant=self.reentrant)


def backward_through(model, call=lambda model, x: model(x), counts=False):
    torch.manual_seed(1)
    x, saved = torch.randn(8, 16, requires_grad=True), []
    hooks = saved_tensors_hooks(lambda t: saved.append(t.shape) or t, lambda t: t)
    with hooks if counts else nullcontext():
        result = call(model, x)
    result.float().square().sum().backward()
    return [x.grad, *(weight.grad for weight in model.parameters())], saved


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_inside_the_decorator_still_drops_activations(reentrant):
    eager = Layer(reentrant)
    selected = autoselect(copy.deepcopy(eager))
    ours, saved = backward_through(selected, counts=True)
    assert_close(ours, backward_through(eager)[0], rtol=1e-4, atol=1e-5)
    assert saved.count((8, 16)) == 1, "only the input is kept"
    assert_fused()


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.usefixtures("own_gates")
def test_checkpointing_around_a_cold_decorated_module(reentrant):
    def call(model, x):
        return checkpoint(model, x, use_reentrant=reentrant)

    eager = Layer()
    selected = autoselect(copy.deepcopy(eager))
    assert_close(*(backward_through(m, call)[0] for m in (selected, eager)), rtol=1e-4, atol=1e-5)
    assert any("gradient" in d.subject and d.winner != "torch" for d in decisions())


def test_autocast():
    def call(model, x):
        with torch.autocast("cpu"):
            return model(x)

    eager = Layer()
    selected = autoselect(copy.deepcopy(eager))
    assert_close(*(backward_through(m, call)[0] for m in (selected, eager)), rtol=3e-2, atol=3e-2)
    assert decisions()[0].dtype == "bfloat16"
    assert_fused()


@pytest.mark.slow
def test_fifty_steps_follow_eagers_loss_curve():
    def losses(model):
        optimiser = torch.optim.AdamW(model.parameters(), lr=3e-4)
        return [train_step(model, optimiser, step) for step in range(50)]

    ours, theirs = losses(autoselect(transformer(32))), losses(transformer(32))
    assert ours == pytest.approx(theirs, rel=1e-4)
    assert ours[-1] < ours[0]
    assert_fused()


@pytest.mark.slow
def test_training_example_runs(example):
    stdout = example("train.py")
    assert "step 19" in stdout
    assert "silu(x0) * x1" in stdout


@pytest.mark.slow
def test_ddp_on_gloo_averages_eagers_gradients(tmp_path):
    code = """
        from torch.nn.parallel import DistributedDataParallel
        from examples.train import transformer
        from tests import shortcuts
        scripted.install(), shortcuts.in_a_child()
        import torch._dynamo  # Once, for both ranks.
        rank = int((child := os.fork()) == 0)
        store = f"file://{sys.argv[1]}"
        torch.distributed.init_process_group("gloo", store, rank=rank, world_size=2)
        tokens = torch.randint(64, (2, 4, 16), generator=torch.Generator().manual_seed(0))
        eager, selected = transformer(32), DistributedDataParallel(autoselect(transformer(32)))
        eager(tokens.flatten(0, 1)).square().mean().backward()
        selected(tokens[rank]).square().mean().backward()
        torch.testing.assert_close(*([w.grad for w in m.parameters()] for m in (selected, eager)))
        assert {d.winner != "torch" for d in decisions()} == {True}
        torch.distributed.destroy_process_group()
        assert rank or os.waitpid(child, 0)[1] == 0
        print("rank is done")
    """
    done = forked([script(tmp_path, code), tmp_path / "store"], env={"GLOO_SOCKET_IFNAME": "lo"})
    assert done.stdout.count("rank is done") == 2


def gated(x, weight):
    return torch.tanh(x) * weight


def leaves():
    return [torch.randn(8, 64, requires_grad=True) for _ in range(2)]


@pytest.mark.parametrize("function", [gated, lambda x, w: torch.relu(x + w)])
@pytest.mark.parametrize("modes", [("off", "tune"), ("tune", "off")], ids="-".join)
def test_checkpoint_that_recomputes_in_another_mode_raises(function, modes):
    with configure(mode=modes[0]):
        result = checkpoint(autoselect(function), *leaves(), use_reentrant=False)
    with configure(mode=modes[1]), pytest.raises(CheckpointError):
        result.sum().backward()
    assert_fused()


def test_tuning_put_off_under_a_checkpoint_is_not_taken_up_by_its_recomputation(monkeypatch):
    monkeypatch.setattr(dispatcher, "RETRY_AFTER_S", 0.0)
    operands = leaves()
    with monkeypatch.context() as short, pytest.warns(AutoselectWarning, match="put off"):
        short.setattr(CpuBackend, "free_bytes", lambda backend: 0)
        result = checkpoint(autoselect(lambda x, w: x.exp() * w), *operands, use_reentrant=False)
    assert_close(torch.autograd.grad(result.sum(), operands[0])[0], result)


def test_saved_tensor_whose_data_is_replaced_by_another_dtype_is_not_misread():
    x, weight = leaves()
    expected = torch.autograd.grad(gated(x, weight).sum(), x)
    result = autoselect(gated)(x, weight)
    weight.data = weight.data.bfloat16()
    assert_close(torch.autograd.grad(result.sum(), x), expected, rtol=0.05, atol=0.03)
    assert_fused()


def test_hook_that_rounds_saved_tensors_gets_eagers_and_not_the_operands_of_a_difference():
    def function(x, y):
        return torch.tanh(x - y) * 2

    selected, y = autoselect(function), torch.full((8, 64), 1000.0)
    x = (y + torch.randn(8, 64)).requires_grad_()
    for _ in range(3):
        with save_on_cpu():
            assert "autoselect::" in selected(x, y).grad_fn.name()
        assert "autoselect::" in selected(x, y).grad_fn.name()

    def rounding(run):
        with saved_tensors_hooks(torch.Tensor.bfloat16, torch.Tensor.float):
            return run(x, y)

    expected = torch.autograd.grad(rounding(function).sum(), x)
    for result in rounding(selected), checkpoint(rounding, selected, use_reentrant=False):
        assert_close(torch.autograd.grad(result.sum(), x), expected)


class Clipped(nn.Module):
    def block(self, x):
        return x.clamp(max=self.high).tanh() * 2

    def forward(self, x):
        hidden = checkpoint(self.block, x.clamp(min=self.low), use_reentrant=False)
        return hidden.clamp(self.low, self.high)


@pytest.mark.parametrize("kind", [float, np.float64])
def test_float_that_varies_is_the_same_inside_a_checkpoint_and_after_it(kind):
    model, x = autoselect(Clipped()), torch.randn(8, 64, requires_grad=True)
    for step in range(4):
        model.low, model.high = kind(-2 - step), kind(0.9 - step / 10)
        result, seen = watched(model, x)
        expected = Clipped.forward(model, x)
        assert_close(result, expected)
        assert_close(*(torch.autograd.grad(y.sum(), x) for y in (result, expected)))
        assert seen.regions


def test_no_gradient_coming_in_is_no_gradient_going_out():
    class Blocked(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x.clone())
        backward = staticmethod(lambda context, grad: None)

    x = torch.zeros(8, 64, requires_grad=True)
    Blocked.apply(autoselect(lambda v: v.sqrt() * 2)(x)).sum().backward()
    assert x.grad is None
    assert_fused()


def test_operand_frozen_after_the_forward_pass_does_not_stop_the_others_gradient():
    x, weight = leaves()
    results = autoselect(gated)(x, weight), gated(x, weight)
    weight.requires_grad_(False)
    assert_close(*(torch.autograd.grad(y.sum(), x, create_graph=True) for y in results))
    assert_fused()
