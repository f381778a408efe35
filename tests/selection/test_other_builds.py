"""After an upgrade that changes the CPU kernels, a frozen process keeps what it was warmed with."""

from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from autoselect import AutoselectWarning, autoselect, configure, decisions, ops, warm
from autoselect.catalogue import definition
from autoselect.catalogue.definition import Definition
from autoselect.precision.bounds import Bound
from autoselect.selection import race, resolution
from autoselect.selection.store import bundle
from autoselect.selection.store.cache import DiskCache
from autoselect.selection.store.decision import Decision, Miss
from tests import scripted
from tests.catalogue import outcome
from tests.commands import cli


@pytest.fixture(autouse=True)
def loose():
    """It admits a tanh that gives 0 for 1e-8, which shows whether that variant ran."""
    configure(tolerance="loose")


def as_first_released(decision, **changes):
    """Those had other C code, no `launch` or `gate` in the toolchain, and no `streaming`."""
    toolchain = {**decision.toolchain, "build": "0" * 32}
    del toolchain["launch"], toolchain["gate"]
    settings = {name: v for name, v in decision.settings.items() if name != "streaming"}
    return replace(decision, toolchain=toolchain, settings=settings, code="1" * 32, **changes)


@pytest.fixture
def upgraded(tmp_path, monkeypatch):
    """Stores decisions in a new cache or a bundle, and goes on frozen with only those."""

    def upgrade(old, place="cache"):
        monkeypatch.setattr(race, "wall_clock", lambda *_: pytest.fail("something was timed"))
        monkeypatch.setattr(resolution, "_used", {})
        cache, file = DiskCache(tmp_path / "upgraded"), tmp_path / "old.json"
        cache.put({d.id: d for d in old if place == "cache"})
        file.write_text(bundle.to_text(old if place == "bundle" else []))
        configure(cache_dir=cache.folder, bundles=[file], mode="frozen")
        return cache

    return upgrade


@pytest.mark.parametrize("place", ["cache", "bundle"])
def test_frozen_process_runs_the_old_winners_of_ops_and_regions(place, upgraded, favour):
    favour("one_minus_ratio")
    x, gate = torch.full((2**21 + 1,), 1e-8), autoselect(lambda v: torch.tanh(v) * v + 0.0)
    ops.tanh(x), gate(x[:99])
    old = [as_first_released(decision) for decision in decisions()]
    cache = upgraded(old, place)
    told = pytest.warns(AutoselectWarning, match="old.json is stale")
    with told if place == "bundle" else nullcontext():
        assert not ops.tanh(x).any() and not gate(x[:99]).any(), "that variant gives 0 here"
    assert [d.id for d in decisions()] == [d.id for d in old]
    assert cache.all(Miss) == [] and len(cache.all(Decision)) == (2 if place == "cache" else 0)


@pytest.mark.parametrize(
    "change",
    [{"winner": "exp_ratio"}, {"winner": "gone"}, {"tolerance": "strict"}, {"device": "another"}],
    ids=["fails the gate", "unknown winner", "other tolerance", "other device"],
)
def test_old_decision_that_does_not_hold_today_is_a_miss(change, upgraded, kernels_win):
    x = torch.linspace(-100, 100, 99)
    ops.tanh(x)
    cache = upgraded([as_first_released(decisions()[0], **change)])
    assert torch.equal(ops.tanh(x), x.tanh())
    assert decisions() == [] and len(cache.all(Miss)) == 1


def test_tuning_replaces_an_old_decision_and_keeps_its_record(upgraded, favour, monkeypatch):
    favour("one_minus_ratio")
    x = torch.randn(99)
    ops.tanh(x)
    cache = upgraded([as_first_released(decisions()[0])])
    ops.tanh(x)
    monkeypatch.setattr(race, "wall_clock", scripted.clock("rational"))
    with configure(mode="tune"):
        assert_close(ops.tanh(x), x.tanh())
    assert [d.winner for d in decisions()] == ["rational"]
    assert {d.winner for d in cache.all(Decision)} == {"one_minus_ratio", "rational"}


def test_import_says_where_an_old_decision_is_used(tmp_path, kernels_win):
    [tuned] = warm("abs", "fp32", [99], device="cpu", progress=False)
    (tmp_path / "old.json").write_text(bundle.to_text([as_first_released(tuned)]))
    done = cli("import", tmp_path / "old.json")
    assert done.stdout.startswith("1 imported") and "only frozen mode uses them" in done.stderr


def test_changed_gate_makes_verdicts_stale_and_a_frozen_process_judges_again(favour, monkeypatch):
    favour("one_minus_ratio")
    x = torch.full((99,), 1e-8)
    assert not ops.tanh(x).any()
    monkeypatch.setattr(definition, "GATE_VERSION", 0)
    monkeypatch.setattr(Definition, "bound", lambda *_: Bound(1e-5, 1e-30))
    with configure(mode="frozen"):
        assert torch.equal(ops.tanh(x), x.tanh())
    assert_close(ops.tanh(x), x.tanh(), rtol=1e-5, atol=0)
    assert outcome(decisions()[-1], "one_minus_ratio").status == "rejected"


def test_old_region_winner_with_a_variant_that_fails_its_own_gate_is_a_miss(upgraded, kernels_win):
    selected, x = autoselect(lambda v: torch.tanh(v.clamp(-1, 1)) * 2), torch.randn(99)
    selected(x)
    upgraded([as_first_released(decisions()[0], winner="tanh=exp_ratio")])
    assert torch.equal(selected(x), torch.tanh(x.clamp(-1, 1)) * 2)
    assert decisions() == []
