"""A saved model is stored data: every release's opens, and today's names one module of ours."""

import io
import pickle

import pytest
import torch
from torch.testing import assert_close

from autoselect import Op, Tolerance, ops
from tests.model.layers import watched
from tests.processes import ROOT, run

X = torch.linspace(-3, 3, 50)
SAVED = [
    ROOT / "tests/fixtures/format-1" / f"model-{name}.pickle" for name in ("a00318a", "cf7b487")
]


class NotingModules(pickle.Unpickler):
    def __init__(self, content):
        super().__init__(io.BytesIO(content))
        self.modules = set()

    def find_class(self, module, name):
        self.modules.add(module)
        return super().find_class(module, name)


@pytest.mark.parametrize("file", SAVED, ids=lambda file: file.stem)
def test_earlier_releases_model_opens_whole_and_is_saved_again_through_one_module(file):
    halve = Op("halve", lambda x: x / 2)
    again = NotingModules(pickle.dumps(old := pickle.loads(file.read_bytes())))
    for model in (old, again.load()):
        assert model.held == [ops.gelu, halve]
        assert model.forward.options.tolerance == Tolerance(1e-3, 1e-6)
        assert list(map(str, model.forward.pinned)) == ["exp(x0) at model.py:3"]
        result, seen = watched(model, X)
        assert_close(result, X.relu().tanh(), rtol=1e-3, atol=1e-6)
        assert seen.regions
    assert {name for name in again.modules if "autoselect" in name} == {"autoselect.saved"}


@pytest.mark.parametrize("name", ["tolerance\nTolerance", "op.callable\nop_named"])
def test_module_that_has_moved_is_found_by_a_process_that_has_imported_nothing(name):
    pickled = f"cautoselect.{name}\n.".encode()
    done = run(["-c", f"import pickle; print(pickle.loads({pickled}).__name__)"], env={})
    assert done.stdout.split() == name.split()[1:]


def test_tolerance_can_be_allowed_among_weights(tmp_path):
    torch.save([Tolerance(1e-3)], tmp_path / "weights.pt")
    with torch.serialization.safe_globals([Tolerance]):
        assert torch.load(tmp_path / "weights.pt") == [Tolerance(1e-3)]
