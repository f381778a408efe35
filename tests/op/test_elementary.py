"""The functions that are written in primitives, judged value by value as an op's variants are."""

import pytest
import torch

from autoselect import decisions, ops
from autoselect.backends import backend_for
from autoselect.core.tolerance import Tolerance
from tests import numerical

CPU = backend_for(torch.device("cpu"))


@pytest.mark.parametrize("name", numerical.ELEMENTARY)
def test_function_passes_the_gate_and_is_within_eight_last_places(name):
    for tolerance in ("default", Tolerance(8 * 2.0**-23, 2.0**-148)):
        verdict = numerical.gated(name, CPU, tolerance)
        assert verdict.passed, verdict.reason


@pytest.mark.parametrize("name", ["sin", "cos"])
def test_sine_and_cosine_are_right_next_to_every_zero_and_for_any_size(name, kernels_win):
    turns = torch.arange(6000, dtype=torch.float64) * torch.pi / 2
    x = torch.cat([turns.float(), torch.logspace(3, 38, 6000)])
    x = torch.cat([x, x.nextafter(x * 2), -x])
    expected = getattr(torch, name)(x.double()).float()
    result = getattr(ops, name)(x)
    torch.testing.assert_close(result, expected, rtol=2e-6, atol=0)
    assert result.abs().max() == 1 and (result.abs() == 1)[expected.abs() == 1].all()
    assert decisions()[0].winner != "torch"
