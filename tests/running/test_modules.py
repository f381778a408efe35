"""Selection in every module that a program calls, with the hook put into this process."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from autoselect import autoselect
from autoselect.model import everywhere, submodules
from autoselect.tools.ipc.request import Request
from autoselect.tools.running import hooks
from tests.model.conftest import fresh_dynamo, only_the_winner_is_built  # noqa: F401
from tests.model.layers import WIDTH, Mlp, Stack, calls, watched
from tests.torch_versions import IS_TORCH_2_7

TORCHS_CALL = nn.Module.__call__


@pytest.fixture
def hook(monkeypatch):
    def install(**options):
        monkeypatch.setattr(hooks, "GIVEN", Request(options=options))
        monkeypatch.setattr(nn.Module, "__call__", TORCHS_CALL)
        for module in (everywhere, submodules):
            monkeypatch.setattr(module, "LEAST_ELEMENTS", 64)
        hooks._module_caller.cache_clear()
        hooks.install(torch)

    return install


@pytest.mark.parametrize("capture", ["whole", "blocks"])
def test_model_is_selected_but_stays_as_it_was_and_is_freed(hook, capture):
    model, x = Stack(), torch.randn(8, WIDTH)
    expected, before = model(x), {name: set(vars(part)) for name, part in model.named_modules()}
    hook(capture=capture)
    result, seen = watched(model, x)
    assert_close(result, expected)
    [swiglu] = [region for region in seen.regions if region.subject == "SwiGLU"]
    assert swiglu.modules == ("Stack.layers.0.mlp", "Stack.layers.1.mlp")
    assert {name: set(vars(part)) for name, part in model.named_modules()} == before
    assert b"autoselect" not in pickle.dumps(model)
    alive = weakref.ref(model)
    del model, result, expected
    gc.collect()
    assert alive() is None


def test_module_with_a_hook_runs_it_and_its_parts_are_selected(hook):
    model, results = Stack(1), []
    model.register_forward_hook(lambda module, given, result: results.append(result))
    hook()
    result, seen = watched(model, torch.randn(8, WIDTH))
    assert results == [result] and calls(seen)["SwiGLU"] == 1


def test_what_the_program_compiles_or_decorates_is_left_to_that(hook):
    graphs, x = [], torch.randn(8, WIDTH)

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    hook()
    model = Stack(1)
    for compiled in (torch.compile(model, backend=backend, fullgraph=True), Stack(1)):
        if isinstance(compiled, Stack):
            compiled.compile(backend=backend, fullgraph=True)
        seen = watched(compiled, x)[1]
        assert not seen.regions and seen.skipped[0].reason == "the program compiles it itself"
    step = torch.compile(lambda x: model(x).sum(), backend=backend, fullgraph=True)
    assert not watched(step, x)[1].regions and graphs
    assert calls(watched(autoselect(Stack(1), capture="blocks"), x)[1])["SwiGLU"] == 1


def test_small_loss_and_a_module_without_tensors_are_not_traced(hook):
    class Greeting(nn.Module):
        def forward(self, name):
            return f"hello, {name}"

    hook()
    assert watched(Greeting(), "you")[0] == "hello, you"
    assert not watched(nn.BCEWithLogitsLoss(), torch.randn(9), torch.rand(9))[1].regions
    seen = watched(nn.Sequential(nn.Linear(4, 4), nn.Tanh()), torch.randn(4))[1]
    assert not seen.regions and "too small" in seen.skipped[0].reason


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpointed_training_has_eagers_gradients(hook, is_reentrant):
    model, x = Mlp(), torch.randn(8, WIDTH, requires_grad=True)
    twin = copy.deepcopy(model)
    twin(x).sum().backward()
    hook()
    seen = watched(lambda: checkpoint(model, x, use_reentrant=is_reentrant).sum().backward())[1]
    assert calls(seen) == {"SwiGLU": 2}
    assert_close([p.grad for p in model.parameters()], [p.grad for p in twin.parameters()])


def test_compiled_part_of_a_plain_model_still_runs_compiled(hook):
    runs = []

    def backend(graph, inputs):
        return lambda *given: runs.append(1) or graph.forward(*given)

    hook()
    model = nn.Sequential(torch.compile(Mlp(), backend=backend), Mlp())
    assert calls(watched(model, torch.randn(8, WIDTH))[1]) == {"SwiGLU": 1} and runs == [1]


ODDITIES = {
    "modules": {"modules": []},
    "parameters": {"parameters": {}},
    "eq": {"__eq__": lambda self, other: self is other},
    "getattr": {"__getattr__": lambda self, name: self._modules[name]},
    "call": {"_call_impl": lambda self, x: Mlp._call_impl(self, x) + 1},
}


@pytest.mark.parametrize("oddity", ODDITIES)
def test_odd_module_does_what_it_does_without_us(hook, oddity):
    if oddity == "parameters" and IS_TORCH_2_7:
        pytest.skip("its Dynamo calls that attribute, so the module runs unchanged, with a warning")
    model, x = type("Odd", (Mlp,), ODDITIES[oddity])(), torch.randn(8, WIDTH)
    expected = model(x)
    hook()
    assert_close(model(x), expected)


def test_patch_of_every_call_sees_every_call(hook):
    hook()
    model, x, seen, ours = Mlp(), torch.randn(8, WIDTH), [], nn.Module.__call__
    model(x)
    nn.Module.__call__ = lambda module, x: seen.append(module) or ours(module, x)
    model(x)
    assert len(seen) == 4


def test_graph_break_is_not_counted_for_another_module_of_its_class(hook):
    class Breaking(Mlp):
        def forward(self, x):
            return super().forward(x) * float(x.sum())

    hook()
    x = torch.randn(8, WIDTH)
    assert watched(nn.Sequential(Breaking()), x)[1].skipped
    assert not watched(nn.Sequential(Mlp()), x)[1].skipped


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_jit_trace_records_nothing_of_ours(hook):
    model, x = nn.Sequential(Mlp()), torch.randn(8, WIDTH)
    expected = torch.jit.trace(model, x).code
    hook()
    assert torch.jit.trace(model, x).code == expected
