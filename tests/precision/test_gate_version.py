"""A stored decision is stale exactly when GATE_VERSION has changed, so the gate must not drift."""

import numpy as np
import pytest
import torch

from autoselect import decisions, ops
from autoselect.core.digest import digest
from autoselect.precision import probes, slack
from autoselect.precision.gate import GATE_VERSION
from tests.precision import pins

ADVICE = "raise GATE_VERSION unless the op is new, and run `python -m tests.precision.pins`"


@pytest.mark.parametrize("name", pins.PARTS)
def test_gate_is_as_it_was_when_its_version_was_last_raised(name):
    stored = pins.stored()
    assert (GATE_VERSION, digest(pins.PARTS[name]())) == (
        stored["version"],
        stored["pins"].get(name),
    ), ADVICE


@pytest.mark.parametrize(
    ("op", "variant", "reason"),
    [
        ("sigmoid", "exp_ratio", "NaN at x=88.75, expected 1"),
        ("tanh", "one_minus_ratio", "0 at x="),
        ("relu", "max_zero", "0 at x=NaN, expected NaN"),
        ("softmax", "unshifted", "in a"),
        ("layer_norm", "one_pass", "in a row with a large mean"),
    ],
)
def test_known_bad_form_is_rejected_for_the_same_reason(op, variant, reason):
    assert reason in pins.verdict_on(op, variant).reason


@pytest.mark.parametrize(
    ("part", "module", "name", "value"),
    [
        ("rule for ops", slack, "MOST", 1e-8),
        ("probes", probes, "_sample", lambda d, n, s: np.ones(n)),
    ],
)
def test_pin_notices_a_change(part, module, name, value, monkeypatch):
    monkeypatch.setattr(module, name, value)
    assert digest(pins.PARTS[part]()) != pins.stored()["pins"][part]


def test_key_holds_the_version_and_no_digest_of_the_gates_text(kernels_win):
    ops.abs(torch.ones(9))
    assert decisions()[0].toolchain["gate"] == str(GATE_VERSION)
