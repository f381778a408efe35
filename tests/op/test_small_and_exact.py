"""A result is finite, not zero, and exact wherever torch's is, whichever variant wins."""

import math

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch.testing import assert_close

from autoselect import Op, configure, decisions, ops
from tests.catalogue import outcome


@triton.jit
def zero_below_a_normal(x):
    return tl.log(tl.where(tl.abs(x) < 2.0**-126, 0.0, x))


@triton.jit
def cut_off(x):
    return tl.where(x < -100, 0.0, tl.exp(x))


@triton.jit
def off_by_a_millionth(x):
    return tl.erf(x) + tl.where(tl.abs(x) < 1e-3, x * 5e-4, 0.0)


@triton.jit
def just_under(x):
    return tl.sqrt(x) * 0.99999994


@pytest.mark.parametrize(
    ("op", "variant", "reason"),
    [
        (ops.log, zero_below_a_normal, "-inf at x=1.175494e-38, expected -87.33654"),
        (ops.exp, cut_off, "0 at x=-100.25, expected 2.897198e-44"),
        (ops.erf, off_by_a_millionth, ", expected "),
        (ops.sqrt, just_under, ", where the original is exact"),
    ],
)
def test_variant_that_loses_a_small_or_an_exact_value_is_rejected(
    op, variant, reason, favour, monkeypatch
):
    assert op._definition.variants
    monkeypatch.setattr(op._definition, "registered", {})
    monkeypatch.setattr(op._definition, "_digest", None)
    op.variant(variant)
    favour(variant.fn.__name__)
    op(torch.ones(100))
    with configure(tolerance="loose"):
        op(torch.ones(100))
    default, loose = decisions()
    assert reason in outcome(default, variant.fn.__name__).reason
    assert default.winner != loose.winner == variant.fn.__name__


@pytest.mark.parametrize(
    ("op", "variant", "x", "expected"),
    [
        (ops.log, "polynomial", 2.0**-140, -140 * math.log(2)),
        (ops.log2, "polynomial", 2.0**-149, -149),
        (ops.exp, "polynomial", -95, math.exp(-95)),
        (ops.exp2, "polynomial", -149, 2.0**-149),
        (ops.softplus, "polynomial", -95, math.exp(-95)),
        (ops.mish, "polynomial", -100, -100 * math.exp(-100)),
        (ops.tanh, "rational", 1e-8, 1e-8),
    ],
)
def test_fast_form_reaches_the_subnormals(op, variant, x, expected, favour):
    favour(variant)
    assert op(torch.full((9,), float(x)))[0].item() == pytest.approx(expected, rel=1e-3, abs=0)
    assert decisions()[0].winner == variant


@pytest.mark.parametrize("variant", ["scaled_sigmoid", "one_minus_ratio", "clamped_ratio"])
def test_tanh_that_cancels_is_rejected_even_when_fastest(variant, favour):
    favour(variant)
    x = torch.tensor([1e-8, -1e-40])
    assert torch.equal(ops.tanh(x), x)
    assert outcome(decisions()[0], variant).status == "rejected"


def test_slack_stays_where_torch_has_that_error_itself(favour):
    favour("polynomial")
    ops.gelu(torch.ones(100))
    ops.log_softmax(torch.ones(3, 100), -1)
    assert [decision.winner for decision in decisions()] == ["polynomial"] * 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_normalise_keeps_a_reciprocal_that_takes_a_subnormal_total(dtype, favour):
    favour("reciprocal", "scaled_reciprocal")
    rows, totals = torch.full((3, 50), 3e-38, dtype=dtype), torch.tensor([2e-39, 1, 0]).to(dtype)
    assert_close(ops.normalise(rows, totals), rows / totals[:, None], rtol=1e-2, atol=0)
    assert decisions()[0].winner == "scaled_reciprocal"


def test_quotient_of_equal_values_is_one(favour):
    favour("reciprocal")
    x = torch.linspace(1, 2, 1000)
    assert ops.div(x, x.clone()).eq(1).all()
    assert outcome(decisions()[0], "reciprocal").status == "rejected"


def test_softmax_keeps_a_low_logit(favour):
    favour("polynomial")
    z = torch.tensor([[0.0, -90.0, 1.0]] * 2)
    assert_close(ops.softmax(z, -1).log(), z.log_softmax(-1))
    assert decisions()[0].winner == "polynomial"


@pytest.mark.parametrize("size", [1e18, 1e25, 5e37])
def test_layer_norm_does_not_overflow_before_its_result(size, kernels_win):
    x = torch.randn(4, 300, generator=torch.Generator().manual_seed(0)) * size
    assert_close(ops.layer_norm(x, (300,)), F.layer_norm(x.double(), (300,)).float())
    assert decisions()[0].winner != "torch"


def test_winner_is_checked_at_the_callers_row_length(favour):
    favour("online")
    rising = torch.linspace(-8, 8, 2**20)[None]
    assert_close(ops.softmax(torch.zeros_like(rising), -1).sum(), torch.tensor(1.0))
    assert_close(ops.softmax(rising, -1), rising.double().softmax(-1).float(), rtol=1e-5, atol=0)
    assert outcome(decisions()[0], "online").reason.endswith("in a long rising row")
    assert decisions()[0].winner != "torch"


def test_users_variant_may_overflow_where_its_reference_does(kernels_win):
    gated = Op("gated", reference=lambda g, u: g * torch.sigmoid(g) * u)

    @gated.variant
    @triton.jit
    def fused(g, u):
        return g * tl.sigmoid(g) * u

    assert gated(torch.full((9,), -100.0), torch.full((9,), math.inf)).isnan().all()
    assert decisions()[0].winner == "fused"
