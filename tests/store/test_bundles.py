import json
import shutil
from dataclasses import replace
from datetime import timedelta, timezone

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from autoselect import AutoselectWarning, configure, decisions, ops, warm
from autoselect.core.errors import InputError
from autoselect.precision.verdict import Verdict
from autoselect.selection.store import bundle
from autoselect.selection.store.cache import DiskCache
from autoselect.selection.store.decision import Decision, Miss
from autoselect.tools.report import FORMATS, render
from tests.commands import cli
from tests.processes import ROOT, obey_permissions, python
from tests.store.samples import decision

FIXTURES = ROOT / "tests" / "fixtures" / "format-1"


def test_format_1_cache_and_bundle_open_whole(tmp_path):
    cache = DiskCache(shutil.copytree(FIXTURES / "cache", tmp_path / "old"))
    stored = bundle.read(FIXTURES / "bundle.json")
    assert bundle.in_order(cache.all(Decision)) == stored
    assert sorted({d.kind for d in stored}) == ["kernel", "op", "region"]
    assert all(cache.get(Decision, d.id) == d for d in stored), "keys must be derived as they were"
    assert len(cache.all(Miss)) == 1 and len(cache.all(Verdict)) > 10
    written = json.loads((FIXTURES / "bundle.json").read_text())["decisions"]
    for old, new in zip(written, json.loads(bundle.to_text(stored))["decisions"], strict=True):
        for was, now in zip(old.pop("candidates"), new["candidates"], strict=True):
            assert was.items() <= now.items()
        assert old.items() <= new.items()


@pytest.mark.slow
def test_bundle_serves_a_frozen_process_with_a_read_only_home(tmp_path, favour):
    favour("rational", "reciprocal")
    options = {"shapes": [(64, 100)], "device": "cpu", "progress": False}
    warmed = warm("tanh", "fp32", **options) + warm("normalise", "bf16", **options)
    assert len(warmed) == 2 and not any(d.keeps_incumbent for d in warmed)
    home = tmp_path / "home"
    home.mkdir()
    cli("export", home / "tuned.json")
    home.chmod(0o500)
    code = """
        scripted.forbid_timing()
        x = torch.rand(60, 100) + 1
        torch.testing.assert_close(ops.tanh(x), x.tanh())
        x = x.bfloat16()
        torch.testing.assert_close(ops.normalise(x, x[:, 0]), x / x[:, :1])
        print(sorted((d.id, d.winner, d.tuned_at) for d in decisions()))
    """
    env = {"HOME": home, "XDG_CACHE_HOME": None, "AUTOSELECT_CACHE_DIR": None}
    env |= {"AUTOSELECT_MODE": "frozen", "AUTOSELECT_BUNDLES": home}
    done = python(tmp_path, code, env=env, preexec_fn=obey_permissions)
    assert done.stdout.strip() == str(sorted((d.id, d.winner, d.tuned_at) for d in warmed))
    assert (done.stderr, [path.name for path in home.iterdir()]) == ("", ["tuned.json"])


def test_bundle_that_is_replaced_is_read_again(tmp_path):
    for made in ([decision(0)], [decision(1), decision(2)]):
        (tmp_path / "B.JSON").write_text(bundle.to_text(made))
        assert set(bundle.index([tmp_path])) == {d.id for d in made}


def test_export_is_sorted_and_the_same_whatever_the_order_of_storing():
    made = [decision(number) for number in range(20)]
    assert bundle.to_text(made) == bundle.to_text(reversed(made))
    assert max(map(len, bundle.to_text(made).splitlines())) < 300


def test_import_merges_keeps_the_newer_and_says_what_does_not_apply(
    tmp_path, cache_dir, kernels_win
):
    [ours] = warm("exp", "fp32", [100], device="cpu", progress=False)
    # In that zone it reads as later.
    earlier = (bundle.tuning_time(ours) - timedelta(hours=1)).astimezone(
        timezone(timedelta(hours=9))
    )
    offered = [
        replace(ours, tuned_at=earlier.isoformat()),
        replace(ours, size="other", settings={"threads": 4096}),
        replace(ours, toolchain={**ours.toolchain, "torch": "1.13.1"}),
        replace(ours, source="1" * 32),
        replace(ours, device="Ascend910_9382"),
    ]
    file = tmp_path / "theirs.json"
    file.write_text(bundle.to_text(offered))
    done = cli("import", file)
    assert done.stdout == "3 imported, 1 already here or older, of 5\n"
    for why in (
        "out of bounds",
        "torch 1.13.1",
        "variants of exp have changed",
        "tuned on Ascend910_9382",
    ):
        assert why in done.stderr
    stored = DiskCache(cache_dir).all(Decision)
    assert len(stored) == 4 and ours in stored


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda text: text[:-20], "not JSON"),
        (lambda text: "[" * 10**5, "not JSON"),
        (lambda text: "[]", "not a bundle"),
        (lambda text: text.replace("2026-12-25T", "today "), "tuned_at should be an ISO time"),
        (lambda text: text.replace('"format": 1', '"format": 2'), "its format is 2"),
        (
            lambda text: text.replace('"shape": [2]', '"shape": "x"'),
            "decision 2: shape should be a list",
        ),
        (
            lambda text: text.replace('"speedup": 4.0', '"speedup": NaN'),
            "speedup should be a number",
        ),
        (lambda text: text.replace("[2]", str([2] * 65)), "limit of 64 dimensions"),
        (lambda text: text.replace('"winner": "fast"', '"winner": "x"'), "not a candidate"),
    ],
)
def test_bad_bundle_is_refused_whole_and_changes_nothing(spoil, cause, tmp_path, cache_dir):
    file = tmp_path / "bad.json"
    file.write_text(spoil(bundle.to_text([decision(0), decision(1)])))
    stderr = cli("import", file, status=2).stderr
    assert cause in stderr and stderr.count("\n") == 1
    assert not cache_dir.exists()
    with configure(bundles=[file], mode="frozen"), pytest.warns(AutoselectWarning, match="skipped"):
        assert torch.equal(ops.abs(torch.tensor([-1.0])), torch.ones(1))
    assert decisions() == []


def test_oversized_bundle_is_refused_without_reading_it(tmp_path):
    with (tmp_path / "huge.json").open("wb") as file:
        file.truncate(bundle.MAX_BYTES + 1)
    with pytest.raises(InputError, match="limit of 256 MiB"):
        bundle.read(tmp_path / "huge.json")


@pytest.mark.parametrize("filler", ["{},", "0,", "[["])
def test_bundle_that_would_fill_the_memory_is_refused_before_it_is_parsed(
    filler, tmp_path, monkeypatch
):
    (tmp_path / "b.json").write_text(f'{{"format": 1, "decisions": [{filler * bundle.MAX_VALUES}')
    monkeypatch.setattr(bundle, "json", None)
    for command in ("import", "report"):
        assert "limit of 20,000,000 values" in cli(command, tmp_path / "b.json", status=2).stderr


def test_bundle_that_does_fill_the_memory_is_refused_clearly(monkeypatch):
    monkeypatch.setattr(bundle, "from_json", lambda *_: bytearray(2**60))
    assert "too large for the memory" in cli("report", FIXTURES / "bundle.json", status=2).stderr


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters()),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=4,
)


@given(st.data(), JSON)
def test_any_edit_is_either_refused_clearly_or_can_be_reported(tmp_path, data, value):
    document = json.loads(bundle.to_text([decision()]))
    record = document["decisions"][0]
    part = data.draw(st.sampled_from([record, *record["candidates"]]))
    part[data.draw(st.sampled_from(sorted(part)))] = value
    (tmp_path / "edited.json").write_text(json.dumps(document))
    try:
        found = bundle.read(tmp_path / "edited.json")
    except InputError as error:
        assert "decision 1" in str(error)
    else:
        assert all(render(found, format).encode() for format in FORMATS)


def test_export_of_an_empty_cache_keeps_the_old_file_and_clear_keeps_other_files(
    tmp_path, cache_dir
):
    file = tmp_path / "good.json"
    DiskCache(cache_dir).put({"name": decision()})
    (cache_dir / "notes.txt").write_text("mine")
    cli("export", file)
    assert "removed 1 decisions" in cli("clear").stdout
    assert "autoselect warm" in cli("export", file, status=1).stderr
    assert bundle.read(file) == [decision()]
    assert (cache_dir / "notes.txt").exists()
