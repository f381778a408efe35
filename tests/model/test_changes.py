"""A copy, a later hook and a changed attribute take effect as in eager."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrize
from torch.testing import assert_close

from autoselect import autoselect
from tests.model.layers import replica_of, traces, watched
from tests.processes import ROOT


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.factor = nn.Parameter(torch.rand(8) + 1), 2.0

    def forward(self, x):
        return F.relu(x * self.factor) * self.weight.float()


class Outer(nn.Module):
    def __init__(self):
        super().__init__()
        self.part, self.shift = Scaled(), 1.0

    def forward(self, x):
        return self.part(x + self.shift)


@pytest.fixture(params=["whole", "blocks"])
def models(request):
    """A decorated model that is warm, and its twin."""
    eager = Outer()
    with torch.no_grad():
        model = autoselect(copy.deepcopy(eager), capture=request.param)
        for _ in range(3):
            model(X), model.part(X)
        yield model, eager


X = torch.linspace(-2, 2, 32).view(4, 8)


def by_attributes(module):
    twin = object.__new__(type(module))
    vars(twin).update(vars(module))
    return twin


def test_shallow_copy_of_a_model_or_a_part_runs_its_own_attributes(models):
    for make in (copy.copy, by_attributes):
        wholes, parts = [make(m) for m in models], [make(m.part) for m in models]
        for whole, part in zip(wholes, parts, strict=True):
            whole.shift, part.factor = -1.0, 5.0
        for pair in (wholes, parts, models, [copy.copy(whole) for whole in wholes]):
            assert_close(*(module(X) for module in pair))
        assert_close(*(whole.forward(X) for whole in wholes))
        assert watched(wholes[0], X)[1].regions


def test_copy_by_the_classs_own_method_runs_its_own_attributes():
    class Copying(Scaled):
        __copy__ = by_attributes

    twin = copy.copy(autoselect(Copying()))
    twin.factor = 5.0
    assert_close(twin.forward(X), (X * 5).relu() * twin.weight)


def test_decorated_fx_graph_can_be_pickled():
    traced = torch.fx.symbolic_trace(Outer())
    expected = traced(X)
    result, seen = watched(pickle.loads(pickle.dumps(autoselect(traced))), X)
    assert_close(result, expected)
    assert seen.regions


def test_forward_lent_to_another_module_still_runs_the_lender(models):
    borrower = nn.Module()
    borrower.forward = models[0].forward
    assert_close(borrower(X), models[1](X))


def test_replicas_use_their_own_weights_and_share_one_trace(models):
    for model in models:
        model.part.register_forward_hook(lambda module, args, y: y + module.weight)
    before = traces()
    for factor in (2.0, 3.0, 4.0):
        replicas = [replica_of(model, lambda weight, f=factor: weight * f) for model in models]
        assert_close(*(replica(X) for replica in replicas))
        assert_close(*(replica.part(X) for replica in replicas))
    assert traces() - before <= 1
    assert_close(*(model(X) for model in models))


def test_part_that_is_saved_alone_holds_nothing_of_ours(models):
    assert b"autoselect" not in pickle.dumps(models[0].part)


@pytest.mark.parametrize("kind", ["forward", "forward_pre"])
def test_global_hook_runs_from_when_it_is_added_until_it_is_removed(models, kind):
    def hook(module, args, *result):
        return -(result or args)[0] if isinstance(module, Scaled) else None

    before = models[1](X)
    with getattr(nn.modules.module, f"register_module_{kind}_hook")(hook):
        assert_close(*(model(X) for model in models))
        assert not torch.equal(models[1](X), before)
    result, seen = watched(models[0], X)
    assert_close(result, before)
    assert seen.regions


def test_changed_weights_parametrisations_and_classes_take_effect(models, monkeypatch):
    changes = [
        lambda m: setattr(m.part.weight, "data", m.part.weight.data.double()),
        lambda m: parametrize.register_parametrization(m.part, "weight", nn.Softsign()),
        lambda m: monkeypatch.setattr(Scaled, "forward", lambda self, x: F.relu(x) * 7),
        lambda m: monkeypatch.setattr(Outer, "forward", lambda self, x: self.part(-x)),
    ]
    for change in changes:
        for model in models:
            change(model)
        result, seen = watched(models[0], X)
        assert_close(result, models[1](X))
        assert seen.regions


@torch.no_grad()
def test_model_pickled_by_format_1_opens_and_can_be_copied():
    model = pickle.loads((ROOT / "tests" / "fixtures" / "format-1" / "model.pickle").read_bytes())
    twin = copy.copy(model)
    twin._modules = {"0": nn.Identity(), "1": model[1]}
    result, seen = watched(model, X)
    assert_close([result, twin(X)], [(X * 3).relu(), X.relu()])
    assert seen.regions
