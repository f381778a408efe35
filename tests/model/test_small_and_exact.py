"""Model code keeps eager's small and exact values, and whatever feeds a rounding."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from autoselect import Op, autoselect, decisions, explain
from tests.catalogue import outcome

ROWS = torch.randn(64, 96, generator=torch.Generator().manual_seed(0))


def assert_kernels_won():
    assert decisions() and all(decision.winner != "torch" for decision in decisions())


@pytest.mark.parametrize(
    ("function", "shift"),
    [
        (lambda z: z.softmax(-1).log(), -92 * torch.eye(64, 96)),
        (lambda z: z.exp().cumsum(-1).log(), -95),
        (lambda z: 1 / F.softplus(z).sqrt(), -95),
    ],
)
def test_tiny_value_survives_to_the_step_that_magnifies_it(function, shift, favour):
    favour("polynomial")
    (selected := autoselect(function))(ROWS)
    assert_close(selected(ROWS + shift), function(ROWS + shift), rtol=1e-2, atol=0)
    assert_kernels_won()


@pytest.mark.usefixtures("every_candidate")
def test_rows_peak_over_itself_is_one_though_a_reciprocal_is_faster(favour):
    favour("reciprocal", "scaled_reciprocal")
    for function in (lambda x, top: x / top, lambda x, top: x / x.amax(-1, keepdim=True) * 127):
        arguments = ROWS, ROWS.amax(-1, keepdim=True)
        assert torch.equal(autoselect(function)(*arguments), function(*arguments))
    reason = outcome(decisions()[0], "normalise=scaled_reciprocal").reason
    assert reason.endswith("where the original is exact")
    assert_kernels_won()


def power(x, y):
    return torch.relu(x).sub(20).pow(y)


def test_power_is_exact_wherever_float32_can_hold_it():
    x, y = torch.meshgrid(torch.arange(0.0, 41), torch.arange(-9.0, 30, 0.5), indexing="ij")
    x, y = x.contiguous(), y.contiguous()
    truth = power(x.double(), y.double())
    is_held = truth.float() == truth
    assert torch.equal(autoselect(power)(x, y)[is_held], truth.float()[is_held])
    assert_kernels_won()


def test_power_is_within_one_place_of_the_truth_for_any_operands():
    def function(x, y):
        return torch.maximum(x, x).pow(y)

    selected = autoselect(function, tolerance="strict")
    exponents = st.floats(width=32) | st.floats(-40, 40, width=32) | st.integers(-9, 9)

    @settings(max_examples=40)
    @given(st.lists(st.tuples(st.floats(width=32), exponents), min_size=32, max_size=32))
    def check(pairs):
        x, y = (torch.tensor(side, dtype=torch.float32) for side in zip(*pairs, strict=True))
        truth = function(x.double(), y.double()).float()
        assert_close(selected(x, y), truth, rtol=2**-23, atol=2**-149, equal_nan=True)

    check()
    assert_kernels_won()


def floor_divided_in_place(y):
    y //= 3
    return y


def assigned_to_integers(y):
    out = torch.zeros(y.shape, dtype=torch.int32)
    out[:] = y
    return out


def through_a_buffer(y):
    buffer = torch.zeros(2, *y.shape)
    rows = buffer.view(-1, y.shape[-1])
    buffer[0].copy_(y)
    return rows.long()


@torch.library.custom_op("tests::quantised", mutates_args=())
def quantised(y: torch.Tensor) -> torch.Tensor:
    return y.round()


quantised.register_fake(torch.empty_like)
users_rounding = Op("users_rounding", reference=lambda y: y.round())

ROUNDINGS = {
    "remainder": lambda y: y % 3,
    "floor division in place": floor_divided_in_place,
    "assignment": assigned_to_integers,
    "copy": lambda y: torch.zeros(y.shape, dtype=torch.int8).copy_(y),
    "buffer": through_a_buffer,
    "float8": lambda y: y.to(torch.float8_e4m3fn).float(),
    "comparison": lambda y: y >= 1,
    "index of the largest": lambda y: y.max(-1).indices,
    "sign": lambda y: (y - 1).sign(),
    "custom op": quantised,
    "user's op": users_rounding,
}


@pytest.mark.parametrize("name", ROUNDINGS)
def test_what_feeds_a_rounding_stays_as_it_is(name):
    def function(x):
        return ROUNDINGS[name](F.silu(x) * 12)

    with explain() as seen:
        assert torch.equal(autoselect(function)(ROWS), function(ROWS))
    assert not [decision for decision in decisions() if "silu" in decision.subject]
    assert "decides an integer" in next(s.reason for s in seen.skipped if s.what == "silu")


@pytest.mark.parametrize(
    "later",
    [
        lambda y: y.max(-1).values,
        lambda y: (y, torch.zeros_like(y, dtype=torch.int64), y.isnan()),
        lambda y: (y @ ROWS.T).argmax(-1),
        lambda y: F.avg_pool1d(F.dropout(y.double(), 0.0), 2),
    ],
)
def test_what_feeds_no_rounding_is_fused(later):
    def function(x):
        return later(F.silu(x) * 12)

    assert_close(autoselect(function)(ROWS), function(ROWS), rtol=1e-5, atol=1e-5)
    assert_kernels_won()


@pytest.mark.parametrize("size", [1.0, 1e18])
def test_variance_and_its_gradient_fit_although_the_sum_of_squares_does_not(size):
    def function(x):
        return F.layer_norm(x, (96,)) + torch.sqrt(x.var(-1, keepdim=True)) / size

    results = []
    for run, dtype in ((autoselect(function), torch.float32), (function, torch.float64)):
        x = (ROWS * 3 * size).to(dtype).requires_grad_()
        y = run(x)
        results.append([y.float(), torch.autograd.grad(y, x, ROWS.flip(0))[0].float() * size])
    assert_close(*results, rtol=1e-4, atol=1e-4)
    assert_kernels_won()


def test_norm_whose_width_is_a_dynamic_shape_is_fused():
    def function(x):
        return F.silu(F.layer_norm(x * 2, x.shape[-1:]))

    selected = autoselect(function, dynamic=True)
    with explain() as seen:
        for x in (ROWS, ROWS[:9, :70].contiguous()):
            assert_close(selected(x), function(x))
    assert not seen.skipped
    assert {decision.subject for decision in decisions()} == {"silu(layer_norm(x0 * 2.0))"}
    assert_kernels_won()


@pytest.mark.usefixtures("every_candidate")
def test_rejection_on_the_callers_data_quotes_none_of_it():
    secret = math.pi * 10
    autoselect(lambda x: x.exp().sin())(torch.linspace(secret, secret + 1, 4096))
    [decision] = decisions()
    on_theirs = [c for c in decision.candidates if c.reason and "caller's data" in c.reason]
    assert on_theirs and all(c.example is None and "=" not in c.reason for c in on_theirs)


def test_half_step_that_eager_rounds_up_from_nearly_zero_stays_above_zero():
    def function(x, y):
        return F.silu(x) * y

    x = torch.linspace(-22, -19, 256).half()
    y = torch.full_like(x, 0.75)
    assert torch.equal(autoselect(function)(x, y) == 0, function(x, y) == 0)
    assert_kernels_won()
