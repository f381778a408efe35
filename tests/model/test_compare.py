import copy

import pytest
import torch
from torch import nn

from autoselect import autoselect, compare, configure, ops
from autoselect.core import modes
from autoselect.tools import comparing
from autoselect.tools.comparison import Comparison, Ratio, Timing
from tests.model.layers import graphs_of
from tests.model.test_verify import Stateful


@pytest.fixture(autouse=True)
def short_batches(monkeypatch):
    monkeypatch.setattr(comparing, "_BATCH_S", 1e-4)


@pytest.fixture(autouse=True)
def few_rounds(monkeypatch):
    monkeypatch.setattr(comparing, "_MOST_ROUNDS", 2)


@pytest.mark.parametrize("decorate", [autoselect, lambda model: model])
def test_module_inputs_and_random_state_are_left_as_they_were(decorate):
    model, x = decorate(Stateful()), torch.randn(8, 32)
    names = sorted(vars(model))
    before = copy.deepcopy((model.state_dict(), x, torch.get_rng_state()))
    told = compare(model, x)
    assert told.has_kernels and 0 < told.max_error < 1e-6
    after = model.state_dict(), x, torch.get_rng_state()
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert model.calls == 0 and sorted(vars(model)) == names


def test_ratio_is_that_of_the_clock(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(comparing._Bench, "_clock", lambda self: now[0])

    @torch.compiler.disable
    def wait():
        now[0] += 3e-5 if modes.is_off() else 1e-5

    told = compare(lambda x: (wait(), x + 1)[1], torch.ones(3))
    assert told.speedup == pytest.approx(3) and told.timings["eager"].call_s == pytest.approx(3e-5)
    assert "is faster than eager: 3.00x" in str(told) and "No kernel of ours ran" in str(told)


def test_range_covers_a_drift_that_no_one_pass_shows():
    ours = [[1.0] * 9] * 8
    assert Ratio.of([[2.0] * 9] * 8, ours) == (2, 2, 2)
    low, median, high = Ratio.of([[2.0] * 9] * 7 + [[2.4] * 9], ours)
    assert median == 2 and low < 1.8 and high > 2.4


def test_rivals_are_timed_and_named():
    told = compare(ops.tanh, torch.randn(64, 64), against="aot_eager")
    assert list(told.speedups) == ["eager", "aot_eager"] and told.has_kernels
    assert told.timings["aot_eager"].max_error == 0 and "aot_eager" in str(told)


def test_error_is_reported(favour):
    favour("one_minus_ratio")
    with configure(tolerance="loose"):
        assert compare(nn.Tanh(), torch.rand(8, 32) * 1e-5).max_error > 1e-4


def test_each_call_gets_inputs_that_no_other_has_changed():
    def extend(history, x):
        assert len(history) == 1 and x[0] == 1
        history.append(x.mul_(2))
        return x

    assert compare(extend, [torch.ones(1)], x=torch.ones(1)).max_error == 0


def test_training_step_leaves_the_gradients_as_they_were():
    class Learner(nn.Linear):
        def step(self, x):
            (loss := self(x).tanh().sum()).backward()
            return loss

    model = Learner(8, 8)
    model.bias.grad = torch.ones(8)
    compare(model.step, torch.randn(4, 8))
    assert model.weight.grad is None and model.bias.grad.eq(1).all()


@pytest.mark.parametrize(
    ("ratio", "words"),
    [(Ratio(0.9, 1.2, 1.3), "cannot be told apart from"), (Ratio(0.5, 0.6, 0.7), "is slower than")],
)
def test_a_tie_and_a_loss_are_called_so(ratio, words):
    timings = dict.fromkeys(("eager", "autoselect"), Timing(1e-3, 1.0, 0.0))
    assert f"{words} eager" in str(Comparison({"eager": ratio}, timings, 11, True))


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="inductor"):
        compare(torch.tanh, torch.ones(1), against=["inducter"])
    with pytest.raises(ValueError, match="at least one tensor"):
        compare(lambda x: None, torch.ones(1))
    with pytest.raises(TypeError, match="compare takes"):
        compare(nn.Tanh, torch.ones(1))


@pytest.mark.parametrize(
    "reach",
    [
        lambda model: autoselect(model).forward,
        lambda model: autoselect(model.forward),
        lambda model: model.append(torch.jit.script(nn.Linear(8, 8))),
    ],
)
def test_statistics_are_left_as_they_were_however_the_module_is_given(reach):
    model = nn.Sequential(nn.BatchNorm1d(8), nn.GELU())
    compare(reach(model), torch.randn(4, 8))
    assert model[0].num_batches_tracked == 0 and not model[0].running_mean.any()


def test_rival_does_not_use_up_the_traces_of_the_users_code():
    def function(x):
        return x + 1

    compare(function, torch.ones(3), against="aot_eager")
    with torch._dynamo.config.patch(recompile_limit=1):
        assert graphs_of(function, torch.ones(3)) == 1


def test_compiled_target_is_refused_and_a_wrapped_eager_is_said_to_be():
    model, x = autoselect(nn.Tanh()), torch.ones(3)
    for compiled in (nn.Sequential(torch.compile(nn.Tanh())), torch.compile(lambda x: x + 1)):
        with pytest.raises(ValueError, match="not compiled"):
            compare(compiled, x)
    assert not compare(model, x).is_eager_wrapped
    assert "overstated" in str(compare(lambda x: model(x), x))
