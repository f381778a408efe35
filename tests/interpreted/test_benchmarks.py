"""The parts of the benchmarks that need an accelerator give right values. Nothing is timed."""

import functools

import pytest
import torch
import triton

from autoselect.backends.targets import a3
from benchmarks import attention, plain_triton
from benchmarks.harness import Ratio
from tests.catalogue import CATALOGUE, operands_for


@pytest.mark.skipif(a3.is_installed(), reason="its interpreter cannot run triton.autotune")
@pytest.mark.parametrize("op", ["sigmoid", "div", "normalise"])
def test_plain_formulation_under_autotune_is_the_op(op, monkeypatch):
    untimed = functools.partial(triton.autotune, do_bench=lambda call, quantiles: [1.0] * 3)
    monkeypatch.setattr(triton, "autotune", untimed)
    operands = operands_for(op, (9, 70))
    result = plain_triton.autotuned(op, operands)(*operands)
    torch.testing.assert_close(result, CATALOGUE[op][0](*operands))


def test_attention_benchmark_runs_both_kernels(monkeypatch):
    monkeypatch.setattr(attention, "ratio", lambda times, *names: Ratio(1, len(times), 1))
    assert attention.compare(torch.device("cpu"), (1, 64, 16), 1).endswith(
        "2.00 (1.00-1.00), original"
    )
