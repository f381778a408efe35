import copy
import functools
import pickle
import subprocess
import sys

import pytest
import torch
from torch import nn

from autoselect import autoselect, explain, restore


def network():
    return nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.GELU()) for _ in range(2)))


def attributes(model):
    return [sorted(vars(part)) for part in model.modules()]


def runs_kernels(function, x):
    with explain() as seen:
        function(x)
    return bool(seen.regions)


def child_only(model):
    autoselect(model[0])
    return model


def by_its_forward(model):
    model.forward = autoselect(model.forward)
    return model


@pytest.mark.parametrize(
    "decorate",
    [
        autoselect,
        autoselect(capture="blocks"),
        child_only,
        by_its_forward,
        lambda model: autoselect(child_only(model), tolerance="loose"),
        lambda model: pickle.loads(pickle.dumps(autoselect(model))),
    ],
)
def test_restored_module_is_as_it_was_and_can_be_decorated_again(decorate):
    plain, x = network(), torch.randn(4096, 8)
    model = decorate(copy.deepcopy(plain))
    assert runs_kernels(model, x)
    assert restore(model) is model and attributes(model) == attributes(plain)
    assert not runs_kernels(model, x) and torch.equal(model(x), plain(x))
    assert b"autoselect" not in pickle.dumps(model)
    assert runs_kernels(autoselect(model), x)


@pytest.mark.slow
def test_restored_model_loads_where_the_package_cannot_be_imported(tmp_path):
    model, x = autoselect(network()), torch.randn(4, 8)
    model(x)
    torch.save((restore(model), x, model(x)), tmp_path / "model.pt")
    program = (
        "import sys, torch; sys.modules['autoselect'] = None\n"
        "model, x, y = torch.load('model.pt', weights_only=False)\n"
        "print(torch.equal(model(x), y))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path) == b"True\n"


def test_forward_of_the_users_own_and_a_wrapper_over_ours_are_kept():
    model, x = network(), torch.randn(64, 8)
    model.forward = own = functools.partial(torch.tanh)
    assert restore(autoselect(model)).forward is own
    model = autoselect(network())
    model.before = model.forward
    model.forward = lambda x: model.before(x) * 2
    assert runs_kernels(model, x) and not runs_kernels(restore(model), x)
    assert torch.equal(model(x), nn.Sequential.forward(model, x) * 2)


@pytest.mark.parametrize("capture", ["whole", "blocks"])
def test_class_is_restored(capture):
    class Gate(nn.Module):
        def forward(self, x):
            return x * x.sigmoid()

    x = torch.randn(256, 256)
    assert runs_kernels(autoselect(Gate, capture=capture)(), x)
    assert restore(Gate) is Gate and not runs_kernels(Gate(), x)


def test_function_is_given_back_unless_another_decorator_lies_over_ours():
    def function(x):
        return x.tanh()

    assert restore(autoselect(function)) is restore(function) is function
    with pytest.raises(TypeError, match="another decorator"):
        restore(torch.no_grad()(autoselect(function)))
    with pytest.raises(TypeError, match="restore takes"):
        restore(torch)


@pytest.mark.parametrize("wrap", [torch.no_grad(), functools.partial])
def test_module_is_refused_if_another_decorator_lies_over_its_forward(wrap):
    model = autoselect(network())
    model.forward = wrap(model.forward)
    with pytest.raises(TypeError, match="another decorator"):
        restore(model)
