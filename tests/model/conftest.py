import pytest
import torch

from autoselect.core import errors
from autoselect.selection import race
from tests import shortcuts
from tests.commands import printed_by
from tests.processes import ROOT

REAL_CLOCK = race.wall_clock


@pytest.fixture(autouse=True)
def only_the_winner_is_built(request, monkeypatch):
    if "every_candidate" not in request.fixturenames:
        shortcuts.build_only_the_winner(monkeypatch)


@pytest.fixture(autouse=True)
def fresh_dynamo(kernels_win):
    torch.compiler.reset()
    torch.manual_seed(0)
    yield
    # Dynamo swallows the error that the warning is turned into.
    assert not [topic for topic in errors._warned if "Error: " in topic]


@pytest.fixture
def example(fresh_dynamo, every_candidate, monkeypatch):
    """Runs one with real races, and gives what it printed."""
    monkeypatch.setattr(race, "wall_clock", REAL_CLOCK)
    return lambda name: printed_by(ROOT / "examples" / name)
