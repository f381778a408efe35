"""Nothing that is stored or shared holds an absolute path, or a value of the caller's tensors."""

import json
import re
import shutil
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from autoselect import autoselect, configure, explain, export_report, ops
from autoselect.precision.verdict import Example, Verdict
from autoselect.region.built import BuiltKernel
from autoselect.selection.store import bundle, database
from autoselect.selection.store.cache import DiskCache
from autoselect.selection.store.decision import Decision, Miss, Outcome
from autoselect.selection.store.privacy import relative_path, shareable, with_relative_paths
from autoselect.selection.store.records import to_json
from autoselect.tools.report import FORMATS, render
from tests.commands import cli
from tests.processes import ROOT
from tests.store.samples import OLD_CACHE, decision


@pytest.fixture
def project(tmp_path, monkeypatch):
    folder = tmp_path / "Jane Doe" / "project"
    folder.mkdir(parents=True)
    monkeypatch.chdir(folder)
    return folder


def test_path_is_relative_to_its_package_or_to_the_working_folder(project, monkeypatch):
    assert relative_path(f"{project}/models/mlp.py:7") == "models/mlp.py:7"
    assert relative_path(f"{project}/.venv/lib/site-packages/timm/a.py:7") == "timm/a.py:7"
    assert relative_path(f"{ROOT}/autoselect/core/files.py") == "autoselect/core/files.py"
    assert relative_path("/home/jane/serve.py:7") == "serve.py:7"
    monkeypatch.chdir("/")
    assert relative_path("/home/jane/serve.py:7") == "serve.py:7"


@pytest.mark.parametrize(
    ("message", "shared"),
    [
        ("/usr/bin/ld: cannot open /tmp/a-1/library.so: full", "ld: cannot open library.so: full"),
        ('loc("{}/k.py":3:4): error', 'loc("k.py":3:4): error'),
        ("error at {}/sub/k.py:3:4", "error at sub/k.py:3:4"),
        ("No such file: '/home/John Smith/k.py'", "No such file: 'k.py'"),
        ("['cc', '-I/home/jane/include', '--out=/tmp/x/a.o']", "['cc', '-Iinclude', '--out=a.o']"),
        ("see file:///home/jane/log.txt", "see log.txt"),
        ("see https://pytorch.org/docs/a.html", None),
        ("x / y, (a)/b/c, and/or 1/2/3 and '/'", None),
    ],
)
def test_message_keeps_all_but_its_absolute_paths(project, message, shared):
    assert with_relative_paths(message.format(project)) == (shared or message)


@given(st.text("/ab.: '\0", max_size=30))
def test_any_message_can_be_shared(text):
    assert not re.search(r"(^| )/a+/a", with_relative_paths(text))


def test_region_and_miss_are_stored_and_explained_by_a_relative_path(
    cache_dir, tmp_path, kernels_win, monkeypatch
):
    monkeypatch.chdir(ROOT / "tests")
    function = autoselect(lambda x: x.abs() * 2)
    with explain() as seen:
        function(torch.ones(100))
    with configure(mode="frozen"):
        function(torch.ones(100, dtype=torch.bfloat16))
    [stored], [miss] = DiskCache(cache_dir).all(Decision), DiskCache(cache_dir).all(Miss)
    assert re.fullmatch(r"store/test_privacy\.py:\d+", stored.location)
    assert miss.location == stored.location and stored.examples_are_probes
    export_report(tmp_path / "seen.json", seen)
    [region] = json.loads((tmp_path / "seen.json").read_text())["regions"]
    assert region["location"] == stored.location


@pytest.mark.parametrize("kind", ["op", "region", "region with a scalar", "training"])
def test_rejection_on_the_callers_tensor_stores_none_of_its_values(
    kind, cache_dir, kernels_win, monkeypatch
):
    secret, real = 4242.125, BuiltKernel.launch

    def wrong_on_the_secret(built, *arguments):
        def launch(output, *rest):
            real(built, *arguments)(output, *rest)
            if any(torch.is_tensor(x) and (x == secret).any() for x in rest):
                output.data.add_(0.5)

        return launch

    monkeypatch.setattr(BuiltKernel, "launch", wrong_on_the_secret)
    x, region = torch.full((99,), secret), autoselect(lambda a, b: a.abs() * b)
    calls = {
        "op": lambda: ops.abs(x),
        "region": lambda: region(x, torch.ones(99)),
        "region with a scalar": lambda: region(torch.ones(99), x[0]),
        "training": lambda: region(x.clone().requires_grad_(), torch.ones(99)),
    }
    assert torch.equal(calls[kind](), x)
    [stored] = DiskCache(cache_dir).all(Decision)
    assert any("the caller's data" in (c.reason or "") for c in stored.candidates)
    assert not re.search(rb"4242\.[16]", (cache_dir / "cache.db").read_bytes())


def rejected(name, at, **times):
    example = Example(at, "4242.25", "4242.5")
    return Outcome(name, "rejected", reason=f"4242.25 at {at}", example=example, **times)


def private(kind, outcome):
    failure = Outcome("broken", "failed", reason="cannot open /home/jane/build/library.so")
    plain = decision(kind=kind, location="/home/jane/model.py:3")
    return replace(plain, candidates=(*plain.candidates, outcome, failure))


@pytest.mark.parametrize(
    "old",
    [
        private("region", rejected("silu=quotient", "x0=4242.125")),
        private("kernel", rejected("exp#1:fp32=builtin", "element of out=4242")),
        private("op", rejected("confirmed_on_the_callers_tensor", "x=4242.125", time_us=1.0)),
    ],
    ids=lambda old: old.kind,
)
def test_earlier_releases_record_opens_whole_and_is_shared_without_what_is_private(
    old, cache_dir, tmp_path
):
    record = to_json(old)
    del record["examples_are_probes"]
    key, text = f"decision:{old.id}", json.dumps(record)
    database.use(cache_dir, lambda connection: connection.write(key, text), writing=True)
    assert DiskCache(cache_dir).get(Decision, old.id) == old
    cli("export", tmp_path / "b.json")
    (tmp_path / "old.json").write_text(json.dumps({"format": 1, "decisions": [record]}))
    with configure(cache_dir=tmp_path / "other"):
        assert cli("import", tmp_path / "old.json").stdout.startswith("1 imported")
    [imported], [exported] = (
        DiskCache(tmp_path / "other").all(Decision),
        bundle.read(tmp_path / "b.json"),
    )
    assert imported == exported and (exported.id, exported.winner) == (old.id, old.winner)
    for shown in (repr(to_json(exported)), *(render([old], format) for format in FORMATS)):
        assert "4242" not in shown and "jane" not in shown
        assert "model.py:3" in shown and "NaN at x=89, expected 1" in shown


def test_first_write_removes_what_is_private_from_an_earlier_releases_cache(cache_dir):
    cache = DiskCache(shutil.copytree(OLD_CACHE, cache_dir))
    old = private("region", rejected("silu=quotient", "x0=4242.125"))
    miss = replace(cache.all(Miss)[0], location="/home/jane/model.py:9")
    records = {f"decision:{old.id}": to_json(old), f"miss:{miss.key_id}": to_json(miss)}
    example = Example("x0=1, x1=4242.125", "1", "2")
    records[f"verdict:{old.id}"] = to_json(Verdict(None, f"1 at {example.input}", example))
    del records[f"decision:{old.id}"]["examples_are_probes"]
    for key, record in records.items():
        text = json.dumps(record)
        database.use(cache_dir, lambda c, key=key, text=text: c.write(key, text), writing=True)
    winners = {d.id: d.winner for d in (*cache.all(Decision), decision(1))}

    def private_parts():
        stored = b"".join(file.read_bytes() for file in cache_dir.glob("cache.db*"))
        return set(re.findall(rb"4242\.\d+|/home/jane", stored))

    assert private_parts() == {b"4242.125", b"4242.25", b"4242.5", b"/home/jane"}
    cache.put({decision(1).id: decision(1)})
    assert private_parts() == set()
    assert {d.id: d.winner for d in cache.all(Decision)} == winners
    assert cache.all(Miss) == [replace(miss, location="model.py:9")]


def test_rejection_on_our_own_probes_keeps_its_values():
    new = replace(private("region", rejected("a", "x0=4242.125")), examples_are_probes=True)
    assert shareable(new).outcome("a") == new.outcome("a")
