"""Python's numbers that vary between calls become symbols in a trace."""

import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from autoselect import autoselect
from tests.model.layers import watched

INTEGERS = [2, 3, 4, -1, 0]
FLOATS = [2.0, 3.0, 0.5, math.inf, math.nan]
USES = {
    "negative base": (lambda n: (-1) ** n, INTEGERS),
    "max of an integer and a float": (lambda n: max(1, n * 0.4), INTEGERS),
    "min of several": (lambda n: min([n, 1, 2.5]), FLOATS),
    "lone f-string": (lambda n: f"{n}", FLOATS),
    "f-string with a width": (lambda n: f"{n * 2:4}", INTEGERS),
    "f-string with a type": (lambda n: f"step {n:03d}", INTEGERS),
    "format": (lambda n: format(n, "4"), INTEGERS),
    "sign of zero": (lambda n: math.copysign(1, n), [2.0, 0.0, -0.0]),
    "key": (lambda n: {2: "two"}.get(n), FLOATS),
    "branch on infinity": (lambda n: "finite" if n < math.inf else "not", FLOATS),
}


@pytest.mark.parametrize("use", USES)
def test_number_that_varies_gives_pythons_value_and_type(use):
    compute, numbers = USES[use]
    selected, x = autoselect(lambda x, n: (x + 1, compute(n))), torch.ones(2)
    assert [repr(selected(x, n)[1]) for n in numbers] == [repr(compute(n)) for n in numbers]


def test_cap_that_becomes_infinite_is_left_out():
    def capped(x, cap):
        return cap * torch.tanh(x / cap) if cap < math.inf else x

    selected, x = autoselect(capped), torch.randn(9)
    assert watched(selected, x, 30.0)[1].regions
    assert torch.equal(selected(x, math.inf), x)


def test_attribute_that_is_zero_keeps_its_sign():
    class Divided(nn.Module):
        def forward(self, x):
            return x / self.divisor

    model, results = autoselect(Divided()), []
    for model.divisor in 0.0, -0.0:
        results.append(model(torch.ones(1)).item())
    assert results == [math.inf, -math.inf]


def test_divisor_that_becomes_zero_raises_under_a_compiler():
    selected, x = autoselect(lambda x, n: x * (1 / n), compiler="aot_eager"), torch.ones(2)
    for n in 2.0, 4.0:
        assert_close(selected(x, n), x / n)
    with pytest.raises(ZeroDivisionError):
        selected(x, 0.0)
