"""What becomes a region, and that it gives eager's values."""

import math
import operator

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from autoselect import Op, autoselect, configure, decisions, ops
from tests.catalogue import outcome
from tests.launches import gpt2_gelu, rms_norm


def check(function, *operands, **tolerances):
    ours, theirs = ([x.clone() if torch.is_tensor(x) else x for x in operands] for _ in range(2))
    with torch.no_grad():
        with configure(mode="off"):
            expected = function(*theirs)
        assert_close(autoselect(function)(*ours), expected, equal_nan=True, **tolerances)
    assert_close(ours, theirs, equal_nan=True, **tolerances)


def in_place_statements(x, y):
    h = x * y
    h.tanh_()
    h += 1
    return h


SPELLINGS = [
    (lambda x, y: torch.sigmoid(x) * y, "sigmoid(x0) * x1"),
    (lambda x, y: F.sigmoid(x).mul(y), "sigmoid(x0) * x1"),
    (lambda x, y: torch.mul(torch.special.expit(x), other=y), "sigmoid(x0) * x1"),
    (lambda x, y, m=nn.Sigmoid(): m(x) * y, "sigmoid(x0) * x1"),  # noqa: B008
    (lambda x, y: ops.sigmoid(x) * y, "sigmoid(x0) * x1"),
    (lambda x, y: y * (1 / (1 + torch.exp(-x))), "x1 * sigmoid(x0)"),
    (lambda x, y: x * x.sigmoid() * y, "silu(x0) * x1"),
    (lambda x, y: gpt2_gelu(x), "gelu_tanh(x0)"),
    (
        lambda x, y: 0.5 * x * (1 + torch.tanh(x * 0.7978845608 * (1 + 0.044715 * x * x))),
        "gelu_tanh(x0)",
    ),
    (lambda x, y: x * 0.5 * (1 + torch.erf(x / math.sqrt(2))), "gelu(x0)"),
    (lambda x, y: F.gelu(x, approximate="tanh") - y, "gelu_tanh(x0) - x1"),
    (lambda x, y: 2 * x / y[:, 0][:, None], "normalise(2.0 * x0, x1)"),
    (lambda x, y: torch.add(abs(x), y, alpha=3), "abs(x0) + 3.0 * x1"),
    (lambda x, y: 2**x + y**2, "exp2(x0) + x1 * x1"),
    (lambda x, y: torch.max(x, y).clamp(max=0.5), "minimum(maximum(x0, x1), 0.5)"),
    (lambda x, y: torch.where(x > 0.1, x, y.exp()), "where(x0 > 0.10000000149011612, x0, exp(x1))"),
    (in_place_statements, "tanh(x0 * x1) + 1.0"),
    (lambda x, y: F.relu(operator.iadd(x, y), inplace=True), "relu(x0 + x1), into x0"),
    (lambda x, y: rms_norm(x, y[0]), "x1 * (x0 * rsqrt(mean(x0 * x0) + 1e-06))"),
    (lambda x, y: F.rms_norm(x, (70,), y[0], 1e-6), "rms_norm"),
    (
        lambda x, y: F.normalize(x),
        "normalise(x0, maximum(sqrt(flat_at_zero(sum(x0 * x0))), 1e-12))",
    ),
    (lambda x, y: y.exp() * (x > 0), "exp(x0) * fp32(x1 > 0.0)"),
    (lambda x, y: (e := x.exp()) / e.sum(-1)[:, None], "t0 = exp(x0); normalise(t0, sum(t0))"),
    (lambda x, y: x.tanh(), "tanh"),
]


@pytest.mark.parametrize(("function", "subject"), SPELLINGS, ids=[s for _, s in SPELLINGS])
def test_each_spelling_becomes_one_kernel(function, subject):
    check(function, *torch.randn(2, 33, 70))
    [decision] = decisions()
    assert decision.subject == subject
    assert decision.winner != "torch"
    assert "tests/" in decision.location


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_regions_keep_dtypes_casts_and_broadcasts(dtype):
    x, weight = torch.randn(5, 9, 70).to(dtype), torch.randn(70).to(dtype)
    for function in (rms_norm, lambda x, w: gpt2_gelu(x), lambda x, w: x.float().sigmoid() * w):
        check(function, x, weight, rtol=2e-2, atol=2e-2)
    assert [decision.winner != "torch" for decision in decisions()] == [True] * 3


def test_reciprocal_of_a_row_is_a_choice_only_where_exact_values_are_not_asked_for(favour):
    favour("reciprocal")
    x = torch.rand(33, 70)
    for tolerance in ("default", "loose"):
        with configure(tolerance=tolerance):
            check(lambda x: x / x.sum(-1, keepdim=True), x)
    assert [d.winner for d in decisions()] == ["normalise=divide", "normalise=reciprocal"]


def test_unsafe_variant_is_kept_out_of_a_region_and_the_report_says_why(favour):
    favour("exp_ratio")
    check(lambda x: torch.tanh(x) * 2, torch.linspace(-2418, 2418, 999))
    assert outcome(decisions()[0], "tanh=exp_ratio").reason == "NaN at x=88.75, expected 1"


@pytest.mark.usefixtures("every_candidate")
def test_region_is_gated_as_a_whole(favour):
    """Under `loose` this tanh passes alone, but dividing by x magnifies its error."""
    favour("one_minus_ratio")
    with configure(tolerance="loose"):
        check(lambda x: torch.tanh(x) / x, torch.linspace(1e-6, 1e-3, 999))
    [decision] = decisions()
    assert outcome(decision, "tanh=one_minus_ratio, div=plain").status == "rejected"


@pytest.mark.usefixtures("every_candidate")
def test_region_must_stay_finite_wherever_the_original_is(favour):
    favour("polynomial")
    selected = autoselect(lambda x: torch.log(torch.exp(x)))
    selected(torch.randn(64))
    assert selected(torch.full((64,), -95.0)).isfinite().all()
    assert outcome(decisions()[0], "exp=polynomial, log=builtin").reason.startswith("-inf at x0=")


@pytest.mark.usefixtures("every_candidate")
def test_many_ops_are_chosen_together_by_search(favour):
    favour("rational", "clamped_ratio", "quotient")
    with configure(budget_s=1):
        check(lambda x: F.silu(x.tanh() + 2) * x.sigmoid(), torch.randn(999))
    [decision] = decisions()
    assert [pick.split("=")[0] for pick in decision.winner.split(", ")] == [
        "tanh",
        "silu",
        "sigmoid",
    ]


def test_site_that_feeds_an_integer_cast_stays_as_it_is():
    def bucket(x):
        return (torch.log(x.abs().float() / 8) / math.log(16) * 8).to(torch.long)

    check(bucket, torch.arange(8, 600))
    check(lambda x: torch.div(x.exp(), 2, rounding_mode="floor"), torch.randn(99))
    assert decisions() == []


def write_between_steps(x, y):
    gate = torch.sigmoid(x)
    x.zero_()
    return gate * y


def read_through_an_alias(x, y):
    alias = x.view(-1).view(x.shape)
    x.relu_()
    return x.add_(alias)


def write_through_an_idle_cast(x, y):
    x.float().tanh_()
    return x * y


def value_used_twice(x, y):
    h = x.exp()
    return h * y, h


def write_seen_by_an_earlier_view(x, y):
    h = x * y
    row = h[0]
    h.sigmoid_()
    return row + 1


@pytest.mark.parametrize(
    "function",
    [
        write_between_steps,
        read_through_an_alias,
        write_through_an_idle_cast,
        value_used_twice,
        write_seen_by_an_earlier_view,
        lambda x, y: x.relu_() * 2,
        lambda x, y: x[:, :9].tanh_(),
        lambda x, y: x.exp().max(1).values.min(y[0, 0]),
        lambda x, y: x.exp() / x.exp().sum(0, keepdim=True),
        lambda x, y: x.exp() / x.exp().sum(-1),
        lambda x, y: x[:, :1].sigmoid() * y[:1],
        lambda x, y: torch.where(x.isnan(), y, x.tanh()),
        lambda x, y: x.sigmoid() * y.long(),
        lambda x, y: torch.exp(x, out=y) + 1,
        lambda x, y: x.tanh() * 1j,
    ],
)
def test_aliases_writes_and_odd_overloads_mean_what_they_did(function):
    check(function, *torch.randn(2, 20, 20))


STEPS = [
    lambda a, b: a * b,
    lambda a, b: a.tanh(),
    lambda a, b: torch.relu(a) - b,
    lambda a, b: a.mul_(0.5),
    lambda a, b: a.relu_(),
    lambda a, b: a.add_(b),
    lambda a, b: a.view(-1).view(a.shape),
    lambda a, b: a + b.mean(-1, keepdim=True),
    lambda a, b: a.float(),
]
PROGRAMS = st.lists(
    st.tuples(st.sampled_from(STEPS), st.integers(0, 2), st.integers(0, 9)), min_size=2, max_size=7
)


@pytest.mark.slow
@settings(max_examples=30)
@given(PROGRAMS)
def test_any_mix_of_steps_views_and_writes_gives_eagers_values(program):
    def function(x, y):
        values = [x, y, x + y]
        for step, a, b in program:
            values.append(step(values[-1 - a], values[b % len(values)]))
        return values[-1], values[len(values) // 2]

    check(function, *torch.randn(2, 6, 10), rtol=1e-4, atol=1e-5)


def test_in_place_region_runs_in_inference_mode_and_counts_as_a_write():
    selected, x = autoselect(lambda x, y: x.add_(y).relu_()), torch.randn(99)
    with torch.inference_mode():
        assert_close(selected(x.clone(), x), 2 * x.relu())
    version = x._version
    assert selected(x, torch.ones(99)) is x and x._version > version
    assert decisions()[0].winner != "torch"


def test_users_op_joins_a_region():
    softsign = Op("soft, sign", F.softsign)

    @softsign.variant
    @triton.jit
    def by_division(x):
        return x / (1 + tl.abs(x))

    check(lambda x: softsign(x * 2) + 1, torch.randn(999))
    assert [(d.subject, d.winner) for d in decisions()] == [
        ("soft, sign(x0 * 2.0) + 1.0", "soft__sign=by_division")
    ]


def test_equal_layers_share_a_decision_and_a_new_length_in_its_bucket_is_free():
    layers = autoselect(nn.Sequential(*(nn.RMSNorm(64, 1e-6) for _ in range(4))))
    with torch.no_grad():
        for length in (33, 40, 64):
            layers(torch.randn(1, length, 64))
    assert len(decisions()) == 1


def test_number_that_changes_between_calls_is_not_baked_in():
    selected = autoselect(lambda x, scale: torch.tanh(x * scale) / x.shape[0])
    for rows, scale in [(3, 0.5), (5, 2.0), (7, 3.0)]:
        x = torch.randn(rows, 64)
        assert_close(selected(x, scale), torch.tanh(x * scale) / rows)
    assert {decision.winner != "torch" for decision in decisions()} == {True}


@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_gelu_whose_tail_meets_an_infinite_factor_keeps_its_fast_form(approximate, favour):
    favour("polynomial")
    gate, up = torch.randn(2, 16, 64).unbind()
    autoselect(lambda a, b: F.gelu(a, approximate=approximate) * b)(gate, up)
    assert decisions()[0].winner.endswith("=polynomial")
