"""A warm op leaves every unusual tensor to torch, in any position, and stays warm."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from autoselect import decisions, ops
from tests.op.test_warm_path import python_calls, warmed
from tests.tensor_kinds import IGNORED_WARNINGS, KINDS, assert_same_outcome, outcome

pytestmark = [pytest.mark.usefixtures("kernels_win"), pytest.mark.filterwarnings(IGNORED_WARNINGS)]

CALLS = [
    lambda home, x, odd: home.relu(odd),
    lambda home, x, odd: home.softmax(odd, -1),
    lambda home, x, odd: home.layer_norm(odd, (6,)),
    lambda home, x, odd: (ops if home is ops else torch).div(odd, x),
    lambda home, x, odd: (ops if home is ops else torch).div(x, odd),
]


def test_each_kind_gives_torchs_result_or_error():
    x, y = torch.randn(6, 6), torch.randn(6, 6)
    for call in CALLS:
        warmed(call, ops, x, y)
    assert [decision.winner != "torch" for decision in decisions()] == [True] * 4
    for make in KINDS.values():
        for call in CALLS * 3:
            odd = make(y)
            assert_same_outcome(*(outcome(call, home, x, odd) for home in (ops, F)))
    assert python_calls(ops.div, x, y) == []


def test_each_kind_of_incoming_gradient_gives_torchs():
    x = torch.randn(6, 6, requires_grad=True)
    assert "autoselect::" in warmed(ops.tanh, x).grad_fn.name()

    def gradient(function, incoming):
        return torch.autograd.grad(function(x), x, incoming)[0]

    for name in ("subclass", "negated", "zero", "functorch wrapper"):
        incoming = KINDS[name](torch.randn(6, 6))
        assert_same_outcome(*(outcome(gradient, f, incoming) for f in (ops.tanh, torch.tanh)))
    batch = torch.randn(3, 6, 6)
    results = ops.tanh(x), x.tanh()
    assert_close(*(torch.autograd.grad(y, x, batch, is_grads_batched=True) for y in results))


def test_anomaly_detection_names_torchs_own_step_for_a_warm_op():
    x = torch.full((6, 6), -1.0, requires_grad=True)
    assert "autoselect::" in warmed(ops.sqrt, x).grad_fn.name()
    with torch.autograd.set_detect_anomaly(True):
        assert ops.sqrt(x).grad_fn.name() == "SqrtBackward0"


@pytest.mark.usefixtures("own_gates")
def test_probes_do_not_trip_the_users_numpy_error_mode():
    with np.errstate(all="raise"):
        ops.exp(torch.randn(99))
    assert decisions()[0].winner != "torch"
