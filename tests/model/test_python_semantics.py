"""What Dynamo would change about the Python in decorated code, and around it."""

import functools
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from autoselect import autoselect
from autoselect.model import conversion
from tests.model.layers import WIDTH, Mlp, calls, watched
from tests.processes import python


@pytest.mark.parametrize("under_the_cache", [lambda function: function, torch.no_grad()])
def test_cached_function_is_called_once(under_the_cache):
    @functools.cache
    @under_the_cache
    def projection(width):
        return torch.randn(width, width)

    selected, x = autoselect(lambda x: (x @ projection(16)).tanh() * 2), torch.randn(8, 16)
    first, (second, seen) = selected(x), watched(selected, x)
    assert torch.equal(first, second) and projection.cache_info().misses == 1
    assert calls(seen) == {"tanh": 1} and "A function with a cache" in seen.skipped[0].reason


def test_cache_that_the_user_puts_on_torchs_function_is_honoured():
    dropped, ones = functools.cache(F.dropout), torch.ones(99)
    selected, x = autoselect(lambda x: (x * dropped(ones)).tanh() * 2), torch.randn(99)
    assert torch.equal(selected(x), selected(x))


def test_body_of_a_cached_function_is_not_traced():
    left = {"scale": 2}
    scale = functools.cache(lambda: left.pop("scale"))

    def function(x):
        try:
            return x.tanh() * scale()
        except KeyError:
            return x

    expected = function(x := torch.randn(9))
    assert_close(autoselect(function)(x), expected)


def count_up(state, x):
    state.value += 1
    return x


def keep_the_last(state, x):
    last = state.value
    state.value += 1
    return x * last


def keep_the_root(state, x):
    state.root = np.sqrt(state.value)
    return x


NUMPY_USES = {
    "array updated in place": (np.zeros(2), count_up),
    "array as a number": (np.ones(()), lambda state, x: x * float(state.value)),
    "array as a condition": (np.ones(1), lambda state, x: x * (2 if state.value > 1 else 1)),
    "counter": (np.int64(0), count_up),
    "scalar that is kept": (np.float64(1), keep_the_last),
    "quotient": (np.int64(2**24 + 1), lambda state, x: x * float(state.value / 1 - 2**24)),
    "scalar's class": (np.float32(1), lambda state, x: x * isinstance(state.value, np.floating)),
    "promotion": (np.float64(2), lambda state, x: x.long() * state.value),
    "tensor of it": (np.float64(2), lambda state, x: torch.tensor(state.value)),
    "sum in float32": (np.float32(2**24), lambda state, x: x * (state.value + 1 - 2**24)),
    "product": (np.float32(2**24), lambda state, x: x * float(math.prod((state.value, 1.1)) % 8)),
    "root that is kept": (np.int64(2), keep_the_root),
}


@pytest.mark.parametrize("use", NUMPY_USES)
def test_numpy_values_behave_as_in_eager(use):
    start, step = NUMPY_USES[use]
    ours, eagers, x = *(SimpleNamespace(value=start.copy()) for _ in range(2)), torch.randn(9)

    def function(state, x):
        return step(state, x).tanh() * 2

    selected = autoselect(function)
    for _ in range(3):
        result, seen = watched(selected, ours, x)
        assert_close(result, function(eagers, x))
        assert repr(ours) == repr(eagers)
        assert seen.regions or "NumPy runs as written" in str(seen)
        ours.value += 1
        eagers.value += 1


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


SCALAR_USES = {
    "operand": lambda x, n: n * x / n + n**x - n,
    "sum of scalars": lambda x, n: x * (1 / (n + 1) ** 0.5),
    "NumPy's function": lambda x, n: x / np.sqrt(x.shape[-1]) * np.log(2 * np.pi),
    "Python's function": lambda x, n: x * float(n) / math.sqrt(n),
    "torch's function": lambda x, n: F.layer_norm(x * 1.0, (np.abs(-4),), eps=n),
    "method": lambda x, n: x.clamp(max=n).view(-1, np.abs(-2)),
}


@pytest.mark.parametrize("use", SCALAR_USES)
@pytest.mark.parametrize("kind", [np.float64, np.float32, np.int64])
def test_numpy_scalar_that_is_only_read_breaks_no_graph(use, kind):
    state = SimpleNamespace(value=kind(3))

    def function(x):
        return SCALAR_USES[use](x, state.value)

    selected = autoselect(function)
    for x in torch.randn(3, 4), torch.arange(12, dtype=torch.int32).view(3, 4):
        result, seen = watched(selected, x)
        assert_close(result, function(x))
        assert not [each for each in seen.skipped if "NumPy" in each.reason]
    for state.value in kind(2), 5.0, np.float32(4):
        assert_close(selected(x), function(x))


def test_layers_that_are_built_from_numpy_scalars_are_one_graph():
    norm = nn.LayerNorm(np.prod([4, 4]), eps=np.float64(1e-3))
    model, x = (
        nn.Sequential(norm, nn.Dropout(np.float64(0.5))).eval(),
        torch.randn(8, 16),
    )
    expected = model(x)
    result, seen = watched(autoselect(model), x)
    assert_close(result, expected)
    assert seen.regions and not seen.skipped


@pytest.mark.parametrize("kind", [float, np.float64])
def test_zero_that_is_passed_keeps_its_sign_and_reaches_its_handler(kind):
    def function(x, number):
        try:
            inverse = 1 / float(number)
        except ZeroDivisionError:
            inverse = 7
        return (x / number).tanh() * inverse

    selected, x = autoselect(function), torch.randn(9)
    for number in map(kind, (2, 3, 0)):
        assert_close(selected(x, number), function(x, number))
    divided = autoselect(lambda x, number: x / number)
    assert [divided(x.abs(), kind(zero))[0] for zero in (0.0, -0.0)] == [math.inf, -math.inf]


class Stepped(nn.Module):
    def __init__(self, start):
        super().__init__()
        self.step, self.axis = start, 0

    def forward(self, x):
        self.axis = 1 - self.axis
        return (x * self.step).softmax(self.axis) * 2


@pytest.mark.parametrize("start", [2, np.int64(2)])
def test_integer_attribute_that_keeps_changing_stops_being_traced(start, monkeypatch):
    monkeypatch.setattr(conversion, "TRACES_WITH_FIXED_INTEGERS", 2)
    monkeypatch.setattr(conversion, "MAX_TRACES", 7)  # Reaching it would warn.
    model, twin, x = autoselect(Stepped(start)), Stepped(start), torch.randn(8, 9)
    for step in range(12):
        model.step = twin.step = start + step
        assert_close(model(x), twin(x))
        assert model.axis == twin.axis


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
@pytest.mark.parametrize("capture", ["whole", "blocks"])
def test_scripted_module_runs_as_it_is_alone_and_beside_selected_ones(capture):
    scripted, x = torch.jit.script(nn.Tanh()), torch.randn(8, WIDTH)
    model = nn.Sequential(Mlp(), scripted)
    expected = model(x)
    result, seen = watched(autoselect(model, capture=capture), x)
    assert_close(result, expected)
    assert seen.regions
    assert_close(autoselect(scripted, capture=capture)(x), x.tanh())


class CountingBackend:
    runs = 0

    def __call__(self, graph, inputs):
        def run(*given):
            self.runs += 1
            return graph.forward(*given)

        return run


def test_function_or_method_that_the_user_has_compiled_stays_compiled():
    class Waves(nn.Module):
        @torch.compile(backend=(backend := CountingBackend()))
        def part(self, x):
            return x.cos() * x

        @torch.compile(backend=backend)
        def forward(self, x):
            return x.cos() + x

    inner, waves = torch.compile(lambda x: x.sin() * x, backend=Waves.backend), Waves()
    seen = watched(autoselect(lambda x: inner(x).tanh() * 2), torch.randn(9))[1]
    assert Waves.backend.runs == 1 and calls(seen) == {"tanh": 1}
    autoselect(lambda x: waves.part(x).tanh() * 2)(torch.randn(9))
    assert Waves.backend.runs == 2
    autoselect(nn.Sequential(waves, nn.Tanh()))(torch.randn(9))
    assert Waves.backend.runs == 3


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("is_decorated", [False, True])
def test_module_that_is_compiled_after_the_first_call_stays_compiled(in_place, is_decorated):
    model, backend, x = nn.Sequential(Mlp(), nn.Tanh()), CountingBackend(), torch.randn(8, WIDTH)
    selected = autoselect(model if is_decorated else lambda x: model(x))
    expected = selected(x)
    if in_place:
        model[0].compile(backend=backend)
    else:
        model[0] = torch.compile(model[0], backend=backend)
    assert_close(selected(x), expected)
    assert backend.runs == 1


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
