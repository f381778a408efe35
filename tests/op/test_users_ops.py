import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch.testing import assert_close

from autoselect import AutoselectWarning, Op, decisions, ops
from autoselect.formula.fingerprint import callable_digest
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
    assert "autoselect::" in softsign(x).grad_fn.name()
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
def test_fast_but_wrong_variant_is_rejected_with_the_input_named(variant, named, favour):
    favour(variant.fn.__name__)
    logistic = op_with("logistic", torch.sigmoid, variant)
    x = torch.tensor([100.0, float("nan"), 5.0005])
    assert_close(logistic(x), torch.sigmoid(x), equal_nan=True)
    [decision] = decisions()
    assert decision.candidates[1].status == "rejected"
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
        return tl.where(x > 0, x, 0.0 - x)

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


def test_op_with_a_built_ins_name_unpickles_as_itself():
    own = op_with("tanh", F.softsign, by_division)
    assert pickle.loads(pickle.dumps([own, ops.tanh])) == [own, ops.tanh]


@pytest.mark.parametrize(
    "derivative",
    [
        lambda x: 1 / (1 + x.abs()),
        lambda x: (1 + x) ** -2,
        lambda x: x.no_such_method(),
        lambda x: x.abs_().add_(1).pow(-2),
    ],
    ids=["wrong", "wrong below zero", "raises", "writes into its argument"],
)
def test_wrong_derivative_gets_a_warning_and_is_not_used(derivative, kernels_win):
    softsign = op_with("softsign", F.softsign, by_division, derivative=derivative)
    x = torch.randn(1000, requires_grad=True)
    with pytest.warns(AutoselectWarning, match="the derivative of softsign is not used"):
        assert_close(*(torch.autograd.grad(f(x).sum(), x) for f in (softsign, F.softsign)))


def test_misspelt_triton_function_is_called_a_misspelling(kernels_win):
    @triton.jit
    def misspelt(x):
        return x / (1 + tl.abz(x))

    op_with("softsign", F.softsign, by_division, misspelt)(torch.randn(99))
    assert outcome(decisions()[0], "misspelt").reason == (
        "it calls triton.language.abz, which does not exist; did you mean abs?"
    )


@pytest.mark.parametrize(
    "table", [lambda v: {"k": v}, lambda v: {"k": {v}}, lambda v: [{"k": (v, abs)}]]
)
def test_constant_in_a_container_is_part_of_a_references_digest(table):
    def reference_reading(constants):
        return lambda x: x * len(constants)

    digests = [callable_digest(reference_reading(table(value))) for value in (1.0, 1.0, 2.0)]
    assert digests[0] == digests[1] != digests[2]


def test_changed_constant_in_a_dict_makes_the_decision_stale(kernels_win):
    def scaled_by(constants):
        return op_with("softsign", lambda x: F.softsign(x) * constants["scale"], by_division)

    x = torch.randn(2**15)
    for scale in (1.0, 2.0):
        assert_close(scaled_by({"scale": scale})(x), scale * F.softsign(x))
    assert [decision.winner for decision in decisions()] == ["by_division", "torch"]
