"""A bad moment is used, marked, and raced again."""

import csv
import io
import os
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from random import Random

import pytest
import torch
import triton

from autoselect import AutoselectWarning, Op, configure, decisions, explain, ops, warm
from autoselect.core.errors import PostponedError
from autoselect.runtime.dispatcher import forget_all_plans
from autoselect.selection import exclusion, race, resolution
from autoselect.selection.race import Race, TimedCandidate
from autoselect.selection.store import bundle
from autoselect.selection.store.cache import DiskCache
from autoselect.selection.store.decision import Decision, Outcome
from autoselect.tools import report
from tests import scripted
from tests.commands import cli


def busy_clock(candidate, calls):
    """After its first timings, every batch of torch's loses a time slice."""
    stalled = candidate.name == "torch" and candidate.calls
    return calls * (2e-4 if candidate.name == "torch" else 1e-4) + 8e-3 * bool(stalled)


def refusing_clock(candidate, calls):
    pytest.fail(f"{candidate.name} was timed")


@pytest.fixture
def new_process(monkeypatch):
    """Calls an op as a process would that has only the stored decisions."""
    configure(tolerance="loose")  # It admits a second formulation.

    def call(clock):
        monkeypatch.setattr(race, "wall_clock", clock)
        monkeypatch.setattr(resolution, "_in_memory", {})
        forget_all_plans()
        x = torch.rand(1000)
        torch.testing.assert_close(ops.sqrt(x), x.sqrt())
        return decisions()[0]

    return call


def test_disturbed_race_serves_its_process_and_is_raced_again_by_the_next(new_process, cache_dir):
    first = new_process(busy_clock)
    assert first.disturbed and first.winner != "torch"
    forget_all_plans()
    ops.sqrt(torch.rand(1000))
    assert decisions() == DiskCache(cache_dir).all(Decision) == [first]
    second = new_process(scripted.clock())
    assert (second.disturbed, second.speedup) == (False, 2.0)
    assert new_process(refusing_clock) == second


def test_machine_that_is_always_busy_stops_racing_until_it_is_warmed(new_process, monkeypatch):
    assert [new_process(busy_clock).races for _ in range(3)] == [2, 4, 6]
    assert new_process(refusing_clock).disturbed
    monkeypatch.setattr(race, "wall_clock", scripted.clock("inverse_rsqrt"))
    [warmed] = warm("sqrt", "fp32", [1000], device="cpu", progress=False)
    assert (warmed.disturbed, warmed.winner) == (False, "inverse_rsqrt")
    assert new_process(refusing_clock) == warmed


@pytest.mark.parametrize("seed", range(5))
def test_noise_and_a_few_stalls_are_no_disturbance(seed, new_process):
    random = Random(seed)

    def clock(candidate, calls):
        usual = calls * (3e-4 if candidate.name == "torch" else 1e-4)
        return usual * random.uniform(1, 2) + 8e-3 * (random.random() < 0.1)

    decision = new_process(clock)
    assert not decision.disturbed and decision.winner != "torch"


def test_frozen_process_uses_a_disturbed_decision(new_process):
    first = new_process(busy_clock)
    with configure(mode="frozen"):
        assert new_process(refusing_clock) == first


def test_disturbed_decision_serves_when_the_new_race_has_to_wait(new_process, monkeypatch):
    first = new_process(busy_clock)

    def taken(device):
        raise PostponedError("another process kept the device")

    monkeypatch.setattr(exclusion, "one_process", taken)
    assert new_process(refusing_clock) == first


def test_candidate_that_killed_a_worker_is_not_raced_again_unsupervised(new_process, cache_dir):
    first = new_process(busy_clock)
    fatal = Outcome("crasher", "failed", reason="it crashed (Segmentation fault)")
    stored = replace(first, candidates=(*first.candidates, fatal))
    DiskCache(cache_dir).put({stored.id: stored})
    assert new_process(refusing_clock) == stored


def test_disturbed_decision_in_a_bundle_is_raced_again_once(new_process, tmp_path):
    (tmp_path / "busy.json").write_text(bundle.to_text([new_process(busy_clock)]))
    with configure(cache_dir=tmp_path / "other", bundles=tmp_path / "busy.json"):
        calm = new_process(scripted.clock())
        assert not calm.disturbed and new_process(refusing_clock) == calm
        assert report.stored_decisions() == [calm]


def test_import_keeps_a_calm_decision_over_a_newer_disturbed_one(new_process, tmp_path, cache_dir):
    calm = new_process(scripted.clock())
    newer = replace(calm, disturbed=True, tuned_at="2999-01-01T00:00:00Z")
    (tmp_path / "busy.json").write_text(bundle.to_text([newer]))
    assert cli("import", tmp_path / "busy.json").stdout.startswith("0 imported")
    assert DiskCache(cache_dir).all(Decision) == [calm]


def no_launch(candidate, calls):
    if candidate.name != "torch":
        raise RuntimeError("launch failed")
    return calls * 1e-3


def test_launches_that_all_fail_beside_a_twin_and_a_reject_are_a_disturbance(new_process):
    first = new_process(no_launch)
    assert {c.status for c in first.candidates} == {"won", "failed", "duplicate", "rejected"}
    assert first.disturbed
    assert new_process(scripted.clock()).winner != "torch"


def test_launches_that_all_fail_beside_a_twin_are_not_stored(monkeypatch, cache_dir):
    monkeypatch.setattr(race, "wall_clock", no_launch)
    doubled = Op("doubled", lambda x: x + x)

    @doubled.variant
    @triton.jit
    def added(x):
        return x + x

    @doubled.variant
    @triton.jit
    def twin(y):
        return y + y

    with pytest.warns(AutoselectWarning, match="launch failed"):
        doubled(torch.rand(99))
    assert [c.status for c in decisions()[0].candidates] == ["won", "failed", "duplicate"]
    assert decisions()[0].disturbed and DiskCache(cache_dir).all(Decision) == []


def test_reports_mark_it_and_keep_it_out_of_the_headline(new_process):
    calm = new_process(scripted.clock())
    both = [calm, replace(calm, size="other", speedup=1154.0, disturbed=True)]
    for format in ("table", "md", "html"):
        text = report.render(both, format)
        assert text.count("1154.00x") == text.count("1154.00x over torch (disturbed)") == 1
        assert "1 of 2 races" in text
    assert "<b>2.00x</b>best" in text and "<b>1 of 1</b>" in text
    rows = csv.DictReader(io.StringIO(report.render(both, "csv")))
    assert {(r["speedup"], r["disturbed"]) for r in rows} == {("2.0", "False"), ("1154.0", "True")}


@pytest.mark.skipif(not Path("/proc/self/schedstat").exists(), reason="the kernel does not tell")
def test_waiting_for_a_core_is_noticed_though_every_timing_is_alike():
    def work():
        start = time.thread_time()
        while time.thread_time() - start < 0.02:
            pass

    cores, candidate = os.sched_getaffinity(0), TimedCandidate("work", work)
    os.sched_setaffinity(0, [min(cores)])  # The rivals inherit it.
    rivals = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(3)]
    try:
        for _ in range(5):
            Race(race.wall_clock).round([candidate])
    finally:
        os.sched_setaffinity(0, cores)
        for rival in rivals:
            rival.kill(), rival.wait()
    assert candidate.is_disturbed


def test_passing_disturbance_is_raced_again_at_once(new_process, monkeypatch):
    races, select, calm = [], resolution.select, scripted.clock()
    monkeypatch.setattr(resolution, "select", lambda *given: races.append(1) or select(*given))
    decision = new_process(lambda *timed: (calm if races[1:] else busy_clock)(*timed))
    assert (decision.disturbed, decision.speedup, decision.races) == (False, 2.0, 2)


def test_explain_marks_it_and_keeps_it_out_of_the_saving(new_process):
    with explain() as seen:
        new_process(busy_clock)
    [region] = seen.regions
    assert region.disturbed and region.saved_us > 0 and seen.saved_us == 0
    assert "over torch (disturbed)" in str(seen) and "leaves out 1 marked disturbed" in str(seen)
