"""We open, change and delete only what we made."""

import json
import shutil
import sqlite3
from contextlib import closing

import diskcache
import pytest
import torch

from autoselect import AutoselectWarning, configure, explain, export_report, ops, warm
from autoselect.selection.store import bundle
from autoselect.selection.store.cache import DiskCache
from autoselect.selection.store.decision import Decision
from autoselect.tools.report import FORMATS, render
from tests.commands import cli
from tests.store.samples import OLD_CACHE, decision

SUFFIXES = ("txt", "json", "csv", "md", "html")


def their_diskcache(folder):
    with diskcache.Cache(folder, eviction_policy="least-recently-used", cull_limit=5) as theirs:
        for key, value in {"decision:theirs": "text", ("a", 1): [2], "big": b"x" * 10**5}.items():
            theirs[key] = value


def their_database(folder):
    with closing(sqlite3.connect(folder / "cache.db")) as connection:
        connection.execute("CREATE TABLE notes (text)")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "make", [their_diskcache, their_database, lambda f: (f / "cache.db").write_text("mine" * 999)]
)
def test_another_programs_files_in_the_cache_folder_are_left_as_they_are(
    make, cache_dir, kernels_win
):
    (cache_dir / "kernels").mkdir(parents=True)
    for name in ("kernel_mine.so", f"kernel_{'0' * 32}.so", "warm_path_notes.so"):
        (cache_dir / "kernels" / name).write_text("mine")
    make(cache_dir)
    before = contents(cache_dir)
    assert "removed 0" in cli("clear").stdout and contents(cache_dir) == before
    warmed = warm("abs", "fp32", [100], device="cpu", progress=False)
    assert DiskCache(cache_dir).all(Decision) == warmed
    assert len(list((cache_dir / "kernels").iterdir())) > 3
    assert "removed 1" in cli("clear").stdout
    assert before.items() <= contents(cache_dir).items()
    assert len(list((cache_dir / "kernels").iterdir())) == 3
    assert DiskCache(cache_dir).all(Decision) == []


def test_database_that_an_earlier_release_shared_keeps_the_other_programs_part(cache_dir):
    cache = DiskCache(shutil.copytree(OLD_CACHE, cache_dir))
    count = len(cache.all(Decision))
    their_diskcache(cache_dir)
    cache.put({"name": decision()})
    with pytest.warns(AutoselectWarning, match="was ignored"):  # Their key looks like ours.
        assert cache.clear() == count + 1 > 1
    with diskcache.Cache(cache_dir) as theirs:
        assert (theirs.eviction_policy, theirs.cull_limit) == ("least-recently-used", 5)
        assert (len(theirs), theirs["decision:theirs"], theirs["a", 1]) == (3, "text", [2])


def test_damaged_cache_of_an_earlier_release_is_still_known_as_ours(cache_dir):
    cache = DiskCache(shutil.copytree(OLD_CACHE, cache_dir))
    stored, file = bundle.in_order(cache.all(Decision)), cache_dir / "cache.db"
    file.write_bytes(b"garbage!" * 20 + file.read_bytes()[160:])
    with pytest.warns(AutoselectWarning, match="was damaged"):
        assert bundle.in_order(cache.all(Decision)) == stored != []


@pytest.fixture
def stored(cache_dir, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    DiskCache(cache_dir).put({"name": decision()})
    (tmp_path / "b.json").write_text(bundle.to_text([decision(1)]))
    (tmp_path / "link.json").symlink_to("b.json")
    (tmp_path / "serve.py").write_text("print('mine')\n")
    (tmp_path / "config.json").write_text('{"format": 1, "hidden_size": 64}')
    (tmp_path / "plan.json").write_text('{"format": 2, "decisions": ["use postgres"]}')
    (tmp_path / "notes.json").write_text('{"format": 2, "decisions": [], "owner": "me"}')
    (tmp_path / "README.md").write_text("# autoselect\n")
    (tmp_path / "workload.csv").write_text("op,dtype,shape\n")


@pytest.mark.parametrize(
    "command",
    [
        "report b.json -o b.json --format csv",
        "report b.json -o link.json --op op1",
        "report -o b.json --format csv",
        "report -o README.md",
        "report -o workload.csv",
        "report -o serve.py --format table",
        "report -o b.json",
        "report -o plan.json",
        "export plan.json",
        "export notes.json",
        "export serve.py",
        "export config.json",
        "export cache/cache.db",
        "doctor --selftest -o b.json",
    ],
)
def test_command_replaces_neither_its_input_nor_a_file_of_another_kind(command, stored, tmp_path):
    before = contents(tmp_path)
    assert "was left as it is" in cli(*command.split(), status=2).stderr
    assert contents(tmp_path) == before


def test_report_replaces_no_bundle_that_it_reads_and_no_file_of_the_users(stored):
    with configure(bundles=["b.json"]):
        assert "is being read" in cli("report", "-o", "b.json", status=2).stderr
        with pytest.raises(ValueError, match="is being read"):
            export_report("b.json")
    with pytest.raises(ValueError, match="not a report"):
        export_report("README.md", [decision()])


def test_report_drops_no_decision_of_a_bundle(stored, tmp_path):
    with explain() as nothing:
        pass
    for shown in ([], nothing, None, [decision()]):
        with pytest.raises(ValueError, match="the report lacks 1 of its decisions"):
            export_report("b.json", shown)
    assert bundle.read(tmp_path / "b.json") == [decision(1)]


def test_export_drops_no_decision_that_only_a_bundle_in_use_holds(stored, tmp_path):
    with configure(bundles=["link.json"]):
        assert "the cache lacks 1 of" in cli("export", "b.json", status=2).stderr
        cli("import", "b.json")
        cli("export", "b.json")
    assert bundle.read(tmp_path / "b.json") == [decision(0), decision(1)]


@pytest.mark.parametrize(("suffix", "format"), list(zip(SUFFIXES, FORMATS, strict=True)))
def test_every_report_can_be_replaced_by_the_next_and_keeps_its_mode(suffix, format, tmp_path):
    with explain() as nothing:
        pass
    with configure(mode="frozen"), explain() as missed:
        ops.abs(torch.ones(3))
    file = tmp_path / f"report.{suffix}"
    file.touch(0o600)
    for shown in ([], nothing, missed, None, [decision()], [decision(), decision(1)]):
        export_report(file, shown)
    assert file.read_text() == render([decision(), decision(1)], format)
    assert file.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("style", [{"sort_keys": True, "indent": 2}, {"separators": (",", ":")}])
def test_export_replaces_a_bundle_that_a_tool_has_saved_again(style, stored, tmp_path):
    file = tmp_path / "b.json"
    file.write_text(json.dumps(json.loads(file.read_text()), **style))
    file.chmod(0o640)
    cli("export", "link.json")
    assert bundle.read(file) == [decision()] and file.stat().st_mode & 0o777 == 0o640
