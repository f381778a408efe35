import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from autoselect import AutoselectWarning, autoselect, configure, ops, verify
from autoselect.region.differentiable import Differentiable
from autoselect.selection.store.cache import DiskCache
from autoselect.selection.store.decision import Decision
from tests.model.layers import graphs_of


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.calls = nn.BatchNorm1d(32), 0

    def forward(self, x):
        self.calls += 1
        return {"out": nn.functional.dropout(self.norm(x.mul_(2)).sigmoid() * self.calls), "n": 3}


class Amplifier(nn.Module):
    """Each region passes its gate, but the matrix product magnifies tanh's error near 0."""

    def forward(self, x):
        harmless = torch.sigmoid(x) * 1e-6
        return torch.tanh(x) @ torch.full((32, 32), 1e4) + harmless[:, :1]


@autoselect
class DecoratedAmplifier(Amplifier):
    pass


@pytest.fixture
def tanh_with_slack(favour):
    favour("one_minus_ratio")
    with configure(tolerance="loose"):
        yield


def tiny_inputs():
    return torch.rand(8, 32) * 1e-5


def test_harmless_selection_passes_and_leaves_all_state_as_it_was():
    model, x = autoselect(Stateful()), torch.randn(8, 32)
    before = copy.deepcopy((model.state_dict(), x, torch.get_rng_state()))
    result = verify(model, x)
    assert result.ok and result.culprits == []
    assert 0 < result.max_error < 1e-6
    torch.testing.assert_close(
        (model.state_dict(), x, torch.get_rng_state()), before, rtol=0, atol=0
    )
    assert model.calls == 0


@pytest.mark.parametrize(
    "make",
    [
        lambda: autoselect(Amplifier()),
        DecoratedAmplifier,
        lambda: nn.Sequential(autoselect(Amplifier())),
    ],
    ids=["instance", "class", "child"],
)
def test_culprit_is_named_and_fix_mends_that_model_alone(make, tanh_with_slack, cache_dir):
    model, other, x = make(), make(), tiny_inputs()
    result = verify(model, x)
    assert not result.ok and result.max_error > 1e-5
    assert [culprit.formula for culprit in result.culprits] == ["tanh(x0)"]
    assert "test_verify.py:" in result.culprits[0].location
    stored = DiskCache(cache_dir).all(Decision)

    assert verify(model, x, fix=True).ok
    expected = Amplifier()(x)
    for fixed in (
        model,
        copy.deepcopy(model),
        pickle.loads(pickle.dumps(model)),
        autoselect(lambda v: model(v)),
    ):
        torch.testing.assert_close(fixed(x), expected, rtol=1e-6, atol=0)
    assert not verify(other, x).ok
    assert DiskCache(cache_dir).all(Decision) == stored


def test_function_and_compiled_module_can_be_fixed(tanh_with_slack):
    x = tiny_inputs()
    for model in (
        autoselect(lambda x: Amplifier.forward(None, x)),
        torch.compile(Amplifier(), backend="autoselect"),
    ):
        assert not verify(model, x).ok
        assert verify(model, x, fix=True).culprits
        assert verify(model, x).ok


def test_only_the_verifying_thread_runs_originals(tanh_with_slack):
    x, gate, seen = torch.full((99,), 1e-8), autoselect(lambda x: x.tanh() * 2), []

    def runs_kernels():
        return not ops.tanh(x).any(), not gate(x).any()

    def model(x):
        with ThreadPoolExecutor(1) as pool:
            elsewhere = pool.submit(lambda: (*runs_kernels(), graphs_of(nn.Tanh(), x))).result()
        seen.append((runs_kernels(), elsewhere))
        return x

    assert [runs_kernels() for _ in range(3)] == [(True, True)] * 3
    verify(model, x)
    assert seen == [((False, False), (True, True, 1)), ((True, True), (True, True, 1))]


def test_half_model_is_held_to_twice_its_own_rounding():
    model = autoselect(nn.Sequential(nn.Linear(32, 32), nn.SiLU(), nn.RMSNorm(32, 1e-6))).bfloat16()
    result = verify(model, torch.randn(8, 32).bfloat16())
    assert result.ok
    assert 1e-3 < result.max_error < result.limit < 2e-2
    assert model[0].weight.dtype == torch.bfloat16


def test_model_with_no_tensor_output_is_refused():
    with pytest.raises(ValueError, match="at least one tensor"):
        verify(autoselect(lambda x: None), torch.ones(1))


def test_inputs_keep_their_strides_and_aliasing():
    memory, seen = torch.randn(64, 64), []

    def model(x, y):
        x.add_(1)
        seen.append((x.stride(), y.stride(), torch.equal(x[:, 0], y[0])))
        return ops.tanh(x.clone())

    before = memory.clone()
    assert verify(model, memory[8:40, 2::2], memory.T[2:5, 8:40])
    assert set(seen) == {((64, 2), (1, 64), True)}
    assert torch.equal(memory, before)


@pytest.mark.parametrize("decorated", [False, True], ids=["undecorated", "torch wins"])
def test_model_with_nothing_selected_gets_a_warning(decorated, favour):
    favour("torch")
    with pytest.warns(AutoselectWarning, match="nothing was selected"):
        assert verify(autoselect(nn.Tanh()) if decorated else nn.Tanh(), torch.randn(99))


def test_inputs_stay_aliases_of_a_buffer_and_of_each_other_across_dtypes():
    class Writer(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("cache", torch.ones(8, 32))

        def forward(self, of_cache, x, bits):
            self.cache.zero_()
            bits.zero_()
            seen.append(float(of_cache.sum() + x.sum()))
            return ops.sigmoid(x)

    seen, model, x = [], Writer(), torch.ones(9, 32)[1:]
    assert verify(model, model.cache[:4], x, x.view(torch.int32))
    assert set(seen) == {0.0}
    assert model.cache.all() and x.all()


def trainable():
    """The first bias has a gradient of rounding noise alone."""
    layers = nn.Linear(32, 32), nn.BatchNorm1d(32), nn.Linear(32, 32), nn.SiLU(), nn.LayerNorm(32)
    return nn.Sequential(*layers)


class Gated(nn.Linear):
    def forward(self, x):
        return (y := super().forward(x)) * y.tanh()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_right_gradients_pass_and_none_is_left_behind(dtype):
    model = autoselect(trainable()).to(dtype)
    x = torch.randn(16, 32, dtype=dtype, requires_grad=True)
    with torch.no_grad():
        result = verify(model, x, gradients=True)
    assert result.ok and result.max_error > 0 and result.has_checked_gradients
    assert all(leaf.grad is None for leaf in (x, *model.parameters()))


@pytest.mark.parametrize("is_closed_over", [False, True])
def test_wrong_gradient_is_found_and_fixed(monkeypatch, is_closed_over):
    module, x = Gated(32, 32), torch.randn(16, 32)
    model = autoselect((lambda x: module(x)) if is_closed_over else module)
    assert verify(model, x, gradients=True).ok
    right = Differentiable.backward

    def wrong(self, grad, *others):
        return right(self, grad * (1.01 if len(grad) == 16 else 1), *others)

    monkeypatch.setattr(Differentiable, "backward", wrong)
    forward_only = verify(model, x)
    assert forward_only.ok and not forward_only.has_checked_gradients
    result = verify(model, x, gradients=True)
    assert not result.ok and result.max_error == pytest.approx(0.01, rel=0.01)
    assert ["tanh" in culprit.formula for culprit in result.culprits] == [True]
    assert verify(model, x, gradients=True, fix=True).ok


def test_input_that_is_no_leaf_may_be_written_into():
    x = torch.randn(16, 32, requires_grad=True) * 1
    assert verify(autoselect(lambda x: x.mul_(2).sigmoid() * 3), x, gradients=True).ok


def test_gradients_of_nothing_are_refused():
    with pytest.raises(ValueError, match="requires_grad"):
        verify(autoselect(nn.Tanh()), torch.ones(1), gradients=True)


def test_gradients_reach_tensors_inside_objects_and_are_judged_in_their_own_dtype():
    batch = SimpleNamespace(x=torch.randn(16, 32, requires_grad=True) * 1)
    assert verify(autoselect(lambda batch: batch.x.sigmoid() * 3), batch, gradients=True).ok
    module, x = Gated(32, 32).bfloat16(), torch.randn(16, 32)
    result = verify(autoselect(lambda x: module(x.bfloat16()).float()), x, gradients=True)
    assert result.limit > 1e-3
    assert verify(autoselect(lambda module, x: module(x)), Gated(32, 32), x, gradients=True).ok
