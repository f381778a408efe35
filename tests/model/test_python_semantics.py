"""What Dynamo would change about the Python in decorated code, and around it."""

import functools

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from autoselect import autoselect
from tests.model.layers import WIDTH, Mlp, calls, watched
from tests.processes import python


def test_cached_function_is_called_once():
    @functools.cache
    def projection(width):
        return torch.randn(width, width)

    selected, x = autoselect(lambda x: (x @ projection(16)).tanh() * 2), torch.randn(8, 16)
    first, (second, seen) = selected(x), watched(selected, x)
    assert torch.equal(first, second) and projection.cache_info().misses == 1
    assert calls(seen) == {"tanh": 1} and "A function with a cache" in seen.skipped[0].reason


def test_numpy_keeps_its_precision_and_its_types():
    def function(x, scale):
        x = x.tanh() * 2
        times = np.arange(4) / 3 + 1e8
        return x * float(times[1] - times[0]) / scale, times, np.sqrt(x.shape[0])

    given = torch.randn(9), np.sqrt(3)
    (result, *others), seen = watched(autoselect(function), *given)
    assert_close(result, function(*given)[0])
    assert [(type(x), x.dtype) for x in others] == [
        (np.ndarray, "float64"),
        (np.float64, "float64"),
    ]
    assert seen.regions


def test_function_that_the_user_has_compiled_stays_compiled():
    runs = []

    def backend(graph, inputs):
        return lambda *given: runs.append(1) or graph.forward(*given)

    inner = torch.compile(lambda x: x.sin() * x, backend=backend)
    seen = watched(autoselect(lambda x: inner(x).tanh() * 2), torch.randn(9))[1]
    assert runs == [1] and calls(seen) == {"tanh": 1}


def test_weights_can_be_swapped_after_a_call():
    if not hasattr(torch._dynamo.config, "invalidate_compile_context_weakrefs"):
        pytest.skip("this torch's Dynamo keeps weak references to what it has traced")
    model, x = autoselect(Mlp()), torch.randn(8, WIDTH)
    with torch.no_grad():
        model(x)
        for part in (model.down.weight, model.down.bias):
            torch.utils.swap_tensors(part, torch.nn.Parameter(torch.zeros_like(part)))
        assert not model(x).any()


@pytest.mark.slow
def test_distributions_are_still_validated_until_the_program_compiles(tmp_path):
    code = """
    def validates():
        try:
            torch.distributions.Normal(0.0, -1.0)
        except ValueError:
            return True
        return False

    autoselect(torch.neg)(torch.ones(3))
    after_ours = validates()
    torch.compile(torch.neg, backend="eager")
    print(after_ours, validates())
    """
    assert python(tmp_path, code).stdout == "True False\n"


def test_lazy_layers_draw_their_weights_in_eagers_order():
    def first_calls(decorate):
        torch.manual_seed(0)
        model = decorate(nn.Sequential(nn.Dropout(), nn.LazyLinear(8), nn.GELU(), nn.LazyLinear(2)))
        with torch.no_grad():
            return model(torch.randn(4, 16)), *watched(model, torch.randn(4, 16))

    *results, seen = first_calls(autoselect)
    assert_close(results, list(first_calls(lambda model: model)[:2]))
    assert calls(seen) == {"gelu": 1}
