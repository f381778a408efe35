"""Decorating a model covers all of it, and `capture="blocks"` does so with few traces."""

import copy
import math
import pickle
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from autoselect import autoselect, configure, verify
from autoselect.model.capture import CapturedForward
from tests.model.layers import WIDTH, Layer, Mlp, Stack, calls, traces, watched

CAPTURES = ["whole", "blocks"]


def pair(model, **options):
    return autoselect(copy.deepcopy(model), **options), model


@pytest.mark.parametrize("capture", CAPTURES)
@torch.no_grad()
def test_submodule_that_is_called_directly_is_selected(capture):
    (model, eager), x = pair(Stack(), capture=capture), torch.randn(8, WIDTH)
    result, seen = watched(model.layers[1].mlp, x)
    assert_close(result, eager.layers[1].mlp(x))
    assert [(r.subject, r.modules) for r in seen.regions] == [("SwiGLU", ("layers.1.mlp",))]


@torch.no_grad()
@pytest.mark.slow
def test_encoder_under_generate_is_selected():
    transformers = pytest.importorskip("transformers")
    sizes = {"d_model": 32, "d_ff": 64, "d_kv": 8, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=50, decoder_start_token_id=0, **sizes)
    model, eager = pair(transformers.T5ForConditionalGeneration(config).eval())
    prompt = torch.arange(2, 12)[None]
    tokens, seen = watched(model.generate, prompt, max_new_tokens=1)
    assert torch.equal(tokens, eager.generate(prompt, max_new_tokens=1))
    modules = {path for region in seen.regions for path in region.modules}
    assert "encoder.block.0.layer.0.layer_norm" in modules


@pytest.mark.parametrize("capture", CAPTURES)
@pytest.mark.slow
def test_layers_under_gradient_checkpointing_and_the_loss_are_selected(capture):
    transformers = pytest.importorskip("transformers")
    dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    config = transformers.GPT2Config(vocab_size=50, n_embd=32, n_layer=2, n_head=2, **dropouts)
    models = pair(transformers.GPT2LMHeadModel(config).train(), capture=capture)
    ids, seen = torch.arange(24).view(2, 12), []
    for model in models:
        model.gradient_checkpointing_enable()
        seen.append(watched(lambda m=model: m(ids, labels=ids).loss.backward())[1])
    assert_close(*([p.grad for p in model.parameters()] for model in models))
    assert calls(seen[0])["gelu_tanh"] == 4  # Each of two layers runs twice.
    assert ("log_softmax" in calls(seen[0])) == (capture == "whole")


@pytest.mark.parametrize(
    ("options", "is_taken"),
    [
        ({}, True),
        ({"weight": torch.linspace(1, 2, 9), "reduction": "none", "ignore_index": 2}, True),
        ({"label_smoothing": 0.1}, False),
    ],
)
def test_cross_entropy_reaches_log_softmax_or_says_why_not(options, is_taken):
    def loss(x, target):
        return F.cross_entropy(x, target, **options).sum()

    x, target = (torch.randn(12, 9) * 30).requires_grad_(), torch.arange(12) % 9
    result, seen = watched(autoselect(loss), x, target)
    assert_close(result, loss(x, target))
    assert_close(*(torch.autograd.grad(y, x) for y in (result, loss(x, target))))
    assert calls(seen) == ({"log_softmax": 1} if is_taken else {})
    assert is_taken or "no smoothing" in seen.skipped[0].reason


def test_dynamic_loss_is_reached_until_it_gains_smoothing():
    eager, x, target = nn.CrossEntropyLoss(), torch.randn(12, 9), torch.arange(12) % 9
    loss = autoselect(lambda *given: eager(*given), dynamic=True)
    for eager.label_smoothing, count in ((0.0, 1), (0.2, 0), (0.0, 1)):
        result, seen = watched(loss, x, target)
        assert_close(result, eager(x, target))
        assert calls(seen)["log_softmax"] == count


@pytest.mark.parametrize("compiler", [None, "aot_eager"])
def test_dynamic_gelu_is_recognised_through_math_pi(compiler):
    def gelu(x):
        inner = math.sqrt(2.0 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))
        return 0.5 * x * (1.0 + torch.tanh(inner))

    x = torch.randn(512, WIDTH)
    result, seen = watched(autoselect(gelu, dynamic=True, compiler=compiler), x)
    assert_close(result, gelu(x))
    assert calls(seen) == {"gelu_tanh": 1}


class KeepsAllItsState(Mlp):
    def __getstate__(self):
        return dict(vars(self))


def test_part_with_its_own_getstate_pickles_after_a_direct_call():
    model, x = autoselect(nn.Sequential(KeepsAllItsState())), torch.randn(8, WIDTH)
    expected = model[0](x)
    result, seen = watched(pickle.loads(pickle.dumps(model))[0], x)
    assert_close(result, expected)
    assert calls(seen) == {"SwiGLU": 1}


@torch.no_grad()
def test_blocks_take_as_many_traces_for_twelve_layers_as_for_two():
    x, counts = torch.randn(8, WIDTH), []
    for depth in (2, 12):
        torch.compiler.reset()
        (model, eager), before = pair(Stack(depth), capture="blocks"), traces()
        assert_close(model(x), eager(x))
        result, seen = watched(model, x)
        assert_close(result, eager(x))
        assert calls(seen) == {"SwiGLU": depth, "RMSNorm": depth}
        assert len(seen.regions[0].modules) == depth
        counts.append(traces() - before)
    assert counts == [2, 2]


@torch.no_grad()
def test_block_follows_later_changes_of_hooks_forward_dtype_and_mode():
    models, x = pair(Stack(), capture="blocks"), torch.randn(8, WIDTH)
    changes = [
        lambda m: m.layers[0].mlp.register_forward_hook(lambda module, args, y: y * 2),
        lambda m: m.layers[1].mlp.up.register_forward_pre_hook(lambda module, args: args[0] + 1),
        lambda m: setattr(m.layers[1].norm, "forward", torch.neg),
        lambda m: m.double(),
    ]
    for change in changes:
        for model in models:
            model(x), model(x), change(model)
        x = x.to(next(models[0].parameters()).dtype)
        assert_close(*(model(x) for model in models))
    model, x = models[0].float(), x.float()
    assert watched(model, x)[1].regions
    with configure(mode="off"):
        assert torch.equal(model(x), models[1].float()(x))


@torch.no_grad()
def test_block_that_is_given_an_object_runs_as_before_until_it_is_not():
    @dataclass
    class Counter:
        count: int = 0

    class Counting(Mlp):
        def forward(self, x, counter=None):
            if counter:
                counter.count += 1
            return super().forward(x)

    model, counter = (
        autoselect(nn.ModuleList([Counting(), Counting()]), capture="blocks"),
        Counter(),
    )
    x = torch.randn(8, WIDTH)
    expected = model[0](x, counter=counter)
    _, seen = watched(model[0], x, counter=counter)
    assert counter.count == 2 and "given an object" in seen.skipped[0].reason
    result, seen = watched(model[0], x, counter=None)
    assert_close(result, expected)
    assert calls(seen) == {"SwiGLU": 1}


@pytest.mark.parametrize("options", [{"capture": "blocks"}, {"dynamic": True}])
@torch.no_grad()
def test_copy_and_pickle_keep_the_options_and_use_their_own_weights(options):
    (model, eager), x = pair(Stack(), **options), torch.randn(8, WIDTH)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert twin.forward.options == model.forward.options
        twin.layers[0].mlp.down.weight.zero_()
        result, seen = watched(twin.layers[0].mlp, x)
        assert_close(result, twin.layers[0].mlp.down.bias.expand(8, WIDTH))
        assert calls(seen) == {"SwiGLU": 1}
    assert_close(model(x), eager(x))
    assert verify(model, x).ok


@torch.no_grad()
def test_pickle_of_an_earlier_release_opens(monkeypatch):
    def as_released(forward):
        return CapturedForward, (forward._module, None, "strict", True, frozenset())

    (model, eager), x = pair(Layer()), torch.randn(8, WIDTH)
    monkeypatch.setattr(CapturedForward, "__reduce__", as_released)
    result, seen = watched(pickle.loads(pickle.dumps(model)), x)
    assert_close(result, eager(x))
    assert calls(seen) == {"SwiGLU": 1, "RMSNorm": 1}


@torch.no_grad()
def test_class_can_be_decorated_with_blocks():
    @autoselect(capture="blocks")
    class Decorated(Stack):
        pass

    assert calls(watched(Decorated(3), torch.randn(8, WIDTH))[1]) == {"SwiGLU": 3, "RMSNorm": 3}


@torch.no_grad()
def test_frozen_dynamic_model_traces_once_for_any_batch_and_length():
    model, eager = pair(Mlp(), dynamic=True)
    model(torch.randn(4, 30, WIDTH))
    before = traces()
    with configure(mode="frozen"):
        for shape, is_tuned in [((5, 25), True), ((2, 60), True), ((9, 200), False)]:
            x = torch.randn(*shape, WIDTH)
            result, seen = watched(model, x)
            assert_close(result, eager(x))
            assert calls(seen) == ({"SwiGLU": 1} if is_tuned else {})
    assert traces() == before and "a frozen miss" in seen.skipped[0].reason
