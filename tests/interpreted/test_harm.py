"""The candidate that would change a result is made the fastest, and must not run."""

import pytest
import torch
import triton
import triton.language as tl
from torch.testing import assert_close

from autoselect import autoselect, decisions
from autoselect.backends.triton_source import define
from autoselect.kernel import devices

ROWS = "c = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]"
PEAK = "tl.max(x, 1)[:, None]"
RAMP = torch.arange(1.0, 257.0).reshape(16, 16)


@pytest.fixture
def later(monkeypatch, favour):
    """What a kernel stores for `x`, once it has been tuned on harmless values."""
    monkeypatch.setattr(devices.Interpreter, "untimed", None)

    def run(stored, x, fastest, dtype=torch.float32):
        favour(fastest)
        lines = [ROWS, "x = tl.load(X + c)", f"tl.store(O + c, {stored}"]
        source = "def k(X, O):\n" + "".join(f"    {line}\n" for line in lines)
        kernel = autoselect(triton.jit(define(source, "k", {"tl": tl, "__name__": __name__})))
        out = torch.zeros(16, 16, dtype=dtype)
        for values in (torch.ones(16, 16), x):
            kernel[(1,)](values.contiguous(), out)
        return out

    return run


def reasons():
    [decision] = decisions()
    return " ".join(f"{each.name}: {each.reason}." for each in decision.candidates)


def test_every_row_keeps_its_peak(later):
    got = later(f"tl.where(x / {PEAK} >= 1.0, 1.0, 0.0))", RAMP * 41, "reciprocal")
    assert got[:, -1].tolist() == [1.0] * 16
    assert "it feeds a comparison" in reasons()


def test_peak_is_quantised_to_127(later):
    got = later(f"x / {PEAK} * 127)", RAMP * 41, "reciprocal", torch.int8)
    assert got[:, -1].tolist() == [127] * 16
    assert "it feeds a store of int8" in reasons()


def test_unsigned_factor_is_not_negated_in_its_own_type(later):
    got = later("tl.exp(-x * (c % 5).to(tl.uint8)))", RAMP / 256, "derived")
    assert_close(got, torch.exp(-RAMP / 256 * ((RAMP - 1) % 5)))


def test_row_far_below_the_tiles_maximum_is_divided_by_its_own_tiny_sum(later):
    x = torch.full((16, 16), -95.0)
    x[0] = 0
    weights = "tl.exp(x - tl.max(x))"
    got = later(f"{weights} / tl.sum({weights}, 1)[:, None])", x, "reciprocal")
    assert_close(got, torch.full((16, 16), 1 / 16))
    assert "normalise#1:fp32=reciprocal: line 4: " in reasons()


def test_row_divided_by_a_subnormal_is_finite(later):
    x = RAMP * 1e-42
    assert_close(later(f"x / {PEAK})", x, "reciprocal"), x / x[:, -1:])
    assert "normalise#1:fp32=reciprocal: line 4: -inf at" in reasons()


def test_plain_reciprocal_stays_for_a_divisor_that_holds_a_1(later):
    got = later(f"x / tl.sum(tl.exp(x - {PEAK}), 1)[:, None])", RAMP, "reciprocal")
    assert_close(got, RAMP / (RAMP - RAMP[:, -1:]).exp().sum(1, keepdim=True))
    assert "normalise#1:fp32=reciprocal" in decisions()[0].winner, reasons()


def test_negative_zero_keeps_its_bits(later):
    stored = "tl.where(x < 0, 0.0, x).to(tl.int32, bitcast=True))"
    assert later(stored, -0.0 * RAMP, "propagating", torch.int32).unique().tolist() == [-(2**31)]


def test_whole_power_stays_whole(later):
    assert torch.equal(later("tl.exp2(x))", RAMP % 24, "exp_ln2"), 2 ** (RAMP % 24))
    assert "where the original is exact" in reasons()


def test_log_of_a_subnormal_is_finite_though_something_is_added(later):
    x = RAMP * 1e-42
    assert_close(later("tl.log(x) + 1.0)", x, "polynomial"), x.log() + 1)
    assert decisions()[0].winner != "original"


@pytest.mark.parametrize("is_promised", [False, True])
def test_factors_are_bracketed_anew_only_where_the_line_promises_they_are_moderate(
    later, is_promised
):
    comment = "  # autoselect: moderate" * is_promised
    x = torch.zeros(16, 16)
    x[0, 0] = 1.0 if is_promised else 1e30
    stored = f"tl.exp(-tl.abs(tl.trans(x) - x) * tl.max(x) * tl.sum(x)).to(tl.float16)){comment}"
    assert later(stored, x, "derived").tolist() == [[1.0] * 16] * 16
    assert ("* (tl.max(x) * -1.0 * tl.sum(x))" in decisions()[0].patch) == is_promised
