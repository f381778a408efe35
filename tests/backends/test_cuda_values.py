"""Steps that must give eager's very bits on a GPU, where the compiler would like to differ."""

import pytest
import torch

from autoselect import autoselect, configure, decisions
from tests.catalogue import DTYPES

pytestmark = [pytest.mark.cuda, pytest.mark.parametrize("dtype", DTYPES, ids=str)]


def through_a_kernel(function, *operands):
    torch.compiler.reset()
    with configure(budget_s=1e-3):
        result = autoselect(function)(*operands)
    assert [decision.keeps_incumbent for decision in decisions()] == [False]
    return result


def test_product_is_rounded_before_the_next_step(dtype, kernels_win):
    x = torch.linspace(0.5, 4, 4096, device="cuda").to(dtype)
    assert not through_a_kernel(lambda x, square: (x * x - square).abs(), x, x * x).any()


def test_negated_zero_has_the_other_sign(dtype, kernels_win):
    x = torch.linspace(-4, 4, 4096, device="cuda").round().to(dtype)
    assert through_a_kernel(lambda x: -x.abs(), x).signbit().all()
