"""Under `torch.use_deterministic_algorithms(True)`, no race decides the bits."""

import sys

import pytest
import torch

from autoselect import autoselect, configure, decisions, ops, warm
from autoselect.selection.store import bundle
from tests.processes import cli, script

# The favoured variant gives 0 here, which only `loose` allows, and torch does not.
TINY = torch.full((99,), 1e-8)


@pytest.fixture(autouse=True)
def restored(favour):
    favour("one_minus_ratio")
    configure(tolerance="loose")
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("mode", ["tune", "frozen"])
@pytest.mark.parametrize("decorated", [False, True])
def test_only_a_bundle_gives_a_kernel(mode, decorated, tmp_path):
    tanh = autoselect(lambda x: x.tanh()) if decorated else ops.tanh
    assert not any(tanh(TINY).any() for _ in range(3))
    (tmp_path / "tuned.json").write_text(bundle.to_text(decisions()))
    configure(mode=mode)
    torch.use_deterministic_algorithms(True)
    assert all(torch.equal(tanh(TINY), TINY.tanh()) for _ in range(3))
    with configure(bundles=tmp_path / "tuned.json"):
        assert not tanh(TINY).any()
    torch.use_deterministic_algorithms(False)
    assert not tanh(TINY).any()


def test_nothing_is_tuned_but_by_warm():
    torch.use_deterministic_algorithms(True)
    ops.tanh(TINY)
    assert decisions() == []
    [decision] = warm("tanh", "fp32", [99], device="cpu", progress=False)
    assert decision.winner == "one_minus_ratio"
    assert torch.equal(ops.tanh(TINY), TINY.tanh())


@pytest.mark.slow
def test_warming_a_deterministic_program_makes_the_decisions_for_its_bundle(tmp_path):
    code = """
        scripted.install()
        torch.use_deterministic_algorithms(True)
        ops.abs(torch.randn(99))
    """
    assert "new decisions: 1," in cli("warm", "--", sys.executable, script(tmp_path, code)).stderr
