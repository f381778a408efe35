import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch.testing import assert_close

from autoselect import Op, decisions, ops
from tests.catalogue import outcome


@triton.jit
def by_division(x):
    return x / (1 + tl.abs(x))


@triton.jit
def overflowing(x):
    return tl.exp(x) / (1 + tl.exp(x))


@triton.jit
def swallowing(x):
    return tl.where(x > -200, tl.sigmoid(x), 0.0)


@triton.jit
def wrong_in_a_narrow_band(x):
    return tl.where((x > 5.0) & (x < 5.001), 1.0, tl.sigmoid(x))


@triton.jit
def with_a_sum(x):
    return x / (1 + tl.abs(x)) + tl.sum(x) * 0


def op_with(name, reference, *variants, **options):
    op = Op(name, reference, **options)
    assert [op.variant(variant) for variant in variants] == list(variants)
    return op


def test_users_op_is_selected_and_differentiates_its_reference(kernels_win):
    softsign = op_with("softsign", F.softsign, by_division, with_a_sum)
    x = torch.randn(1000, requires_grad=True)
    assert_close(softsign(x.detach()), F.softsign(x))
    assert_close(torch.autograd.grad(softsign(x).sum(), x)[0], 1 / (1 + x.abs()) ** 2)
    [decision] = decisions()
    assert (decision.winner, decision.formula) == ("by_division", "x / (1 + tl.abs(x))")
    assert outcome(decision, "with_a_sum").status == "unsupported"
    assert "triton.language.sum" in outcome(decision, "with_a_sum").reason


def test_given_derivative_lets_the_kernel_run_in_training(kernels_win):
    softsign = op_with(
        "softsign", F.softsign, by_division, derivative=lambda x: (1 + x.abs()) ** -2
    )
    x = torch.randn(1000, requires_grad=True)
    assert "WithGradient" in softsign(x).grad_fn.name()
    assert_close(*(torch.autograd.grad(f(x).sum(), x) for f in (softsign, F.softsign)))


@pytest.mark.parametrize(
    ("variant", "named"),
    [
        (overflowing, "NaN at x=88.75, expected 1"),
        (swallowing, "0 at x=NaN"),
        (wrong_in_a_narrow_band, "1 at x=5.0"),
    ],
    ids=["overflowing", "swallowing", "narrow"],
)
def test_fast_but_wrong_variant_is_rejected_with_the_input_named(variant, named, kernels_win):
    logistic = op_with("logistic", torch.sigmoid, variant)
    x = torch.tensor([100.0, float("nan"), 5.0005])
    assert_close(logistic(x), torch.sigmoid(x), equal_nan=True)
    [decision] = decisions()
    assert decision.winner == "torch"
    assert decision.candidates[1].reason.startswith(named)


def test_variant_added_to_a_warm_built_in_op_enters_the_next_call(favour, monkeypatch):
    definition = ops.abs._definition
    monkeypatch.setattr(definition, "registered", dict(definition.variants))
    monkeypatch.setattr(definition, "_digest", None)
    favour("by_sign")
    x = torch.randn(100)
    ops.abs(x)

    @ops.abs.variant
    @triton.jit
    def by_sign(x):
        return tl.where(x < 0, -x, x)

    assert torch.equal(ops.abs(x), x.abs())
    assert decisions()[1].winner == "by_sign"


def test_three_arguments_and_a_reference_that_works_in_place(kernels_win):
    clip = Op("clip", lambda x, low, high: x.clone().clamp_(low, high))

    @clip.variant
    @triton.jit
    def propagating(x, low, high):
        return tl.clamp(x, low, high, propagate_nan=tl.PropagateNan.ALL)

    x, low, high = torch.randn(3, 500)
    assert_close(clip(x, low, high), x.clamp(low, high))
    assert decisions()[0].winner == "propagating"


def test_mistakes_in_registering_are_named():
    softsign = op_with("softsign", F.softsign, by_division)
    with pytest.raises(TypeError, match=r"above @triton\.jit"):
        softsign.variant(lambda x: x)
    with pytest.raises(ValueError, match="div takes 2 arguments, but by_division takes 1"):
        ops.div.variant(by_division)
    with pytest.raises(ValueError, match="already has a candidate named 'builtin'"):

        @ops.exp.variant
        @triton.jit
        def builtin(x):
            return x

    with pytest.raises(TypeError, match="must be callable"):
        Op("broken", reference=3)


def test_ops_copy_and_pickle_as_themselves():
    softsign = op_with("softsign", F.softsign, by_division)
    assert pickle.loads(pickle.dumps([ops.tanh, softsign])) == [ops.tanh, softsign]
    assert copy.deepcopy(softsign) is softsign
