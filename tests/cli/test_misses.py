"""What frozen mode missed, and why a bundle did not help."""

import json
from dataclasses import replace

import pytest
import torch

from autoselect import AutoselectWarning, configure, export_report, ops, warm
from autoselect.selection.store import bundle
from tests.commands import cli


@pytest.fixture
def tuned(tmp_path, kernels_win):
    with configure(cache_dir=tmp_path / "elsewhere"):
        return warm("exp", "fp32", [100], device="cpu", progress=False)[0]


def frozen_on(tmp_path, *decisions):
    (tmp_path / "fleet.json").write_text(bundle.to_text(decisions))
    return configure(mode="frozen", bundles=[tmp_path / "fleet.json"])


@pytest.mark.parametrize(
    ("name", "value"), [("device", "Ascend910_9382"), ("torch", "1.13.1"), ("threads", "96")]
)
def test_bundle_of_another_machine_gets_one_warning_with_the_difference(
    tmp_path, tuned, name, value
):
    changes = {name: value} if name == "device" else {"toolchain": {**tuned.toolchain, name: value}}
    with frozen_on(tmp_path, replace(tuned, **changes)), pytest.warns(AutoselectWarning) as given:
        for size in (90, 3000):
            x = torch.randn(size)
            assert torch.equal(ops.exp(x), x.exp())
    [warning] = given
    assert "fleet.json fits this machine" in str(warning.message) and value in str(warning.message)


def test_report_lists_a_miss_with_its_cause_until_it_is_tuned(tmp_path, tuned):
    with frozen_on(tmp_path, tuned, replace(tuned, device="another of the fleet")):
        ops.exp(torch.randn(90, dtype=torch.bfloat16))
        ops.tanh(torch.randn(3, 5))
    table = cli("report").stdout
    assert "tuned for float32, and this is bfloat16" in table
    assert "3x5" in table and "it was never tuned" in table
    warm("tanh", "fp32", [(3, 5)], device="cpu", progress=False)
    for suffix in ("json", "html", "md"):
        export_report(tmp_path / f"r.{suffix}")
        text = (tmp_path / f"r.{suffix}").read_text()
        assert "this is bfloat16" in text and "never tuned" not in text
    assert [m["subject"] for m in json.loads((tmp_path / "r.json").read_text())["misses"]] == [
        "exp"
    ]
    assert [d.subject for d in bundle.read(tmp_path / "r.json")] == ["exp", "tanh"]
