"""What the commands say must be true, and must need no glossary."""

import json
import sys
from dataclasses import replace

import pytest
import torch

from autoselect import AutoselectWarning, Op, configure, explain, export_report, ops, warm
from autoselect.core.keys import size_in_words
from autoselect.runtime import reasons
from autoselect.selection.store import bundle
from autoselect.selection.store.cache import DiskCache
from autoselect.selection.store.decision import Miss, Outcome
from autoselect.tools import report
from autoselect.tools.warming import jobs
from tests import processes
from tests.commands import cli
from tests.store.samples import decision

pytestmark = pytest.mark.usefixtures("kernels_win")


@pytest.fixture
def tuned(tmp_path):
    with configure(cache_dir=tmp_path / "elsewhere"):
        return warm("exp", "fp32", [100], device="cpu", progress=False)[0]


def with_toolchain(tuned, **changes):
    return replace(tuned, toolchain={**tuned.toolchain, **changes})


def test_two_speedups_of_one_key_name_their_rivals():
    table = report.render([decision(), decision(compiler="inductor", speedup=1.2)], "table")
    assert "4.00x over torch" in table and "1.20x over inductor" in table


def test_stale_decisions_are_marked_and_left_out_of_the_headline(tuned, cache_dir, tmp_path):
    stale = [
        with_toolchain(tuned, gate="1"),
        with_toolchain(tuned, torch="1.13.1"),
        replace(tuned, source="0" * 32),
    ]
    with_users = (*tuned.candidates, Outcome("users_own", "slower", origin="written"))
    still_good = [
        with_toolchain(tuned, threads="96"),
        replace(tuned, source="1" * 32, candidates=with_users),
    ]
    DiskCache(cache_dir).put({each.id: each for each in (*stale, *still_good)})
    table = cli("report").stdout
    assert table.count("(stale)") == 3 and "Stale: 3 of 5" in table
    assert all(cause in table for cause in ("precision checks", "another torch", "other variants"))
    assert "<b>2 of 2</b>" in cli("report", "--format", "html").stdout
    assert "Stale: 3 of 5" in cli("export", tmp_path / "b.json").stderr
    export_report(tmp_path / "r.json")
    records = json.loads((tmp_path / "r.json").read_text())["decisions"]
    assert sum(bool(record["stale"]) for record in records) == 3
    assert not any(each.stale for each in bundle.read(tmp_path / "r.json"))


@pytest.mark.parametrize("change", ["gate", "source"])
def test_stale_bundle_is_not_tuned_again_in_silence(tuned, tmp_path, change):
    old = with_toolchain(tuned, gate="1") if change == "gate" else replace(tuned, source="0" * 32)
    (tmp_path / "old.json").write_text(bundle.to_text([old]))
    with configure(bundles=tmp_path / "old.json"):
        ops.exp(torch.randn(5000))  # It never had this size.
        with pytest.warns(AutoselectWarning, match="exp in .*old.json is stale"):
            ops.exp(torch.randn(100))


@pytest.mark.parametrize(
    ("torchs_us", "changes", "words"),
    [
        (9894, {}, "too unsteady for polynomial to win round after round (torch took 9894 us"),
        (9894, {"disturbed": True}, "its race met a busy machine"),
        (4800, {}, "polynomial is too close to torch to win"),
        (4000, {}, "torch is faster"),
    ],
)
def test_lost_race_is_told_by_its_real_cause(torchs_us, changes, words):
    candidates = (
        Outcome("torch", "won", torchs_us),
        Outcome("polynomial", "slower", 4725),
        Outcome("wrong_at_the_real_shape", "rejected", 1),
    )
    assert words in reasons.for_loss(decision(winner="torch", candidates=candidates, **changes))


def test_size_is_told_in_words():
    assert size_in_words(
        "up to 64 in rows of up to 8 on 2 levels (full, column, number), eps=1"
    ) == (
        "up to 64 elements in rows of up to 8, with rows that are unevenly spaced, "
        "from a whole tensor, one value for each column and a number, eps=1"
    )


def test_warming_a_program_that_never_reaches_us_gives_a_hint():
    done = processes.cli("warm", "--", sys.executable, "-c", "pass")
    assert "new decisions: 0" in done.stderr and "warm -- autoselect run SCRIPT" in done.stderr


def test_misses_with_one_cause_are_told_once():
    misses = [
        Miss(f"{k}", f"r{k}", "region", "float32", "cpu", "", "", 1, (), ()) for k in range(9)
    ]
    [line] = jobs.from_misses(misses, torch.device("cpu"))[1]
    assert line.startswith("r0 fp32 and 8 more: a region is warmed by running its program")


def test_report_reads_the_json_that_explain_saved(tmp_path):
    with explain() as seen:
        ops.tanh(torch.ones(9)), ops.tanh(torch.ones(9).double())
    export_report(saved := tmp_path / "why.json", seen)
    export_report(tmp_path / "why.txt", seen)
    assert cli("report", saved).stdout == (tmp_path / "why.txt").read_text()
    cli("report", saved, "-o", tmp_path / "why.html")
    assert "where the time goes" in (tmp_path / "why.html").read_text()
    assert "takes no filter" in cli("report", saved, "--ops", "tanh", status=2).stderr
    saved.write_text(saved.read_text().replace('"calls": 1', '"calls": "many"'))
    assert "calls should be a whole number" in cli("report", saved, status=2).stderr


@pytest.mark.parametrize(
    ("reference", "cause"),
    [
        (lambda x: (x.sin(), x.cos()), "several results"),
        (lambda x: x - x.mean(0), "mixes rows"),
        (lambda x: x.mul_(1), "works in place"),
    ],
)
def test_op_that_can_never_have_a_kernel_says_so(reference, cause):
    x = torch.randn(4, 9)
    with pytest.warns(AutoselectWarning, match=f"the op odd always runs torch: .*{cause}"):
        torch.testing.assert_close(Op("odd", reference)(x), reference(x))
