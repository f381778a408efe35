"""A decorated thing stays what it was."""

import copy
import inspect
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from autoselect import Op, autoselect, decisions, ops
from tests.processes import finish, python, start


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(16, 16)

    def forward(self, x, scale=2.0):
        """Its docstring."""
        return torch.sigmoid(self.linear(x)) * scale


@autoselect
class DecoratedClass(Gated):
    pass


class WithMethods:
    @autoselect
    def method(self, x):
        return x.tanh() + 1

    @autoselect
    @staticmethod
    def static(x):
        return x.tanh() + 2


@autoselect(tolerance="strict")
def strict_function(x, *, shift=3):
    return x.tanh() + shift


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def test_functions_and_methods_keep_their_signature_and_pickle():
    x = torch.randn(64)
    results = [WithMethods().method(x), WithMethods.static(x), strict_function(x, shift=3)]
    assert_close(results, [x.tanh() + k for k in (1, 2, 3)])
    assert [decision.tolerance for decision in decisions()] == ["default", "default", "strict"]
    assert str(inspect.signature(strict_function)) == "(x, *, shift=3)"
    assert pickle.loads(pickle.dumps(strict_function)) is strict_function


@pytest.mark.parametrize(
    "make", [lambda: autoselect(Gated()), DecoratedClass], ids=["instance", "class"]
)
def test_module_keeps_its_type_state_hooks_copies_and_pickles(make):
    model, x, calls = make(), torch.randn(4, 16), []
    assert isinstance(model, Gated)
    assert list(model.state_dict()) == ["linear.weight", "linear.bias"]
    assert str(inspect.signature(model.forward)) == "(x, scale=2.0)"
    assert_close(model(x), Gated.forward(model, x))
    assert decisions()[0].winner != "torch"
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        twin.linear.weight.zero_()
        assert_close(twin(x), torch.sigmoid(twin.linear.bias).expand(4, 16) * 2)
    assert_close(model(x), Gated.forward(model, x))
    model.register_forward_hook(lambda *_: calls.append("outer"))
    model.linear.register_forward_hook(lambda *_: calls.append("inner"))
    model(x)
    assert calls == ["inner", "outer"]


def test_twelve_sequentials_are_each_captured():
    for width in range(12):
        autoselect(nn.Sequential(nn.GELU()))(torch.randn(2**width + 1))
    assert len(decisions()) == 12


def test_three_dtypes_and_twenty_shapes_stay_selected(monkeypatch):
    from autoselect.runtime.dispatcher import Dispatcher

    planned, real = [], Dispatcher.find
    monkeypatch.setattr(
        Dispatcher, "find", lambda *args: planned.append(type(args[0])) or real(*args)
    )
    selected = autoselect(lambda x: x.relu() * 2)
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        for rank in range(1, 6):
            for length in range(9, 13):
                selected(torch.ones((1,) * rank + (length,), dtype=dtype))
    assert planned.count(Dispatcher) == 60
    assert torch._dynamo.config.recompile_limit == 8


def test_code_that_cannot_be_captured_runs_once_as_before(capsys):
    def through_numpy(x):
        return torch.from_numpy(x.numpy() + 1)

    @autoselect
    def awkward(x):
        print("seen")
        if x.sum().item() > 0:
            x = through_numpy(x)
        return x.tanh() * 2

    assert_close(awkward(torch.ones(9)), torch.full((9,), 2.0).tanh() * 2)
    assert capsys.readouterr().out == "seen\n"
    assert len(decisions()) == 1


def test_users_error_is_the_one_eager_raises():
    with pytest.raises(RuntimeError, match=r"size of tensor a \(3\) must match"):
        autoselect(lambda x, y: x.tanh() + y)(torch.ones(3), torch.ones(4))


def test_inner_tolerance_holds_inside_an_outer_decorator():
    assert_close(
        autoselect(lambda x: strict_function(x).relu() * 2)(torch.zeros(9)), torch.full((9,), 6.0)
    )
    assert {d.subject: d.tolerance for d in decisions()} == {
        "tanh(x0) + 3.0": "strict",
        "relu(x0) * 2.0": "default",
    }


@pytest.mark.slow
def test_backend_is_found_by_name_with_no_import_and_refuses_a_mode_in_words(tmp_path):
    """In a process of its own: once a backend has raised, Dynamo goes on watching every frame."""
    path = tmp_path / "by_name.py"
    path.write_text(
        "import torch\n"
        "torch.compile(lambda x: x.tanh() * 2, backend='autoselect')(torch.ones(9))\n"
        "import autoselect\n"
        "print(autoselect.decisions()[0].subject)\n"
        "torch.compile(torch.exp, backend='autoselect', mode='max-autotune')(torch.ones(9))\n"
    )
    done = finish(start([path]), status=1)
    assert done.stdout == "tanh(x0) * 2.0\n"
    assert "InputError: the autoselect backend has no modes" in done.stderr


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_ops_and_decorated_code_run_inside_inductor_with_no_graph_break():
    softsign, model, x = Op("softsign", F.softsign), autoselect(Gated()), torch.randn(4, 16)

    def mixed(x):
        return ops.normalise(softsign(ops.tanh(model(strict_function(x)))), x[:, 0])

    cold = torch.compile(mixed, fullgraph=True)(x)
    assert decisions() == []
    expected = mixed(x)
    torch.compiler.reset()
    assert_close([cold, torch.compile(mixed, fullgraph=True)(x)], [expected] * 2)


def test_first_use_of_the_package_may_be_inside_a_full_graph(tmp_path):
    code = """
        import autoselect as package
        f = torch.compile(lambda x: package.ops.gelu(x), fullgraph=True, backend="aot_eager")
        print(f(torch.zeros(3)).sum().item())
    """
    assert python(tmp_path, code).stdout == "0.0\n"


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_tracers_see_the_original():
    model, x = autoselect(Gated()), torch.randn(4, 16)
    traced = [
        torch.jit.trace(lambda v: strict_function(v), x, check_trace=False),
        torch.fx.symbolic_trace(nn.Sequential(model)),
    ]
    assert decisions() == []
    assert_close([f(x) for f in traced], [x.tanh() + 3, Gated.forward(model, x)])


def test_what_cannot_be_decorated_is_named():
    with pytest.raises(TypeError, match="not on 'strict'"):
        autoselect("strict")


@pytest.mark.slow
def test_distilgpt2_gives_eagers_tokens_and_passes_verify():
    transformers = pytest.importorskip("transformers")
    from autoselect import verify

    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    prompt = torch.tensor([[464, 3139, 286, 4881, 318]])
    options = {"max_new_tokens": 12, "do_sample": False, "pad_token_id": 0}
    expected = model.generate(prompt, **options)
    assert torch.equal(autoselect(model).generate(prompt, **options), expected)
    fused = {"gelu_tanh(x0)", "t0 = x0 + x1; t0, layer_norm(t0, x2, x3)"}
    assert fused <= {d.subject for d in decisions()} and "torch" not in {
        d.winner for d in decisions()
    }
    assert verify(model, prompt).ok


@pytest.mark.slow
def test_inference_example_runs(example):
    pytest.importorskip("transformers")
    stdout = example("generate.py")
    assert "ok=True" in stdout
    assert "gelu_tanh(x0)" in stdout
