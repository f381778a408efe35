"""The benchmarks run. What they measure is not asserted: a test must not depend on speed."""

import json
import re
import sys
from pathlib import Path

import pytest
import torch

from autoselect.catalogue.published import replacements
from benchmarks import a3_table, check_device
from benchmarks.check_device import Step
from tests.commands import printed_by
from tests.processes import ROOT
from tests.stand_ins.queued_cpu import queued_cpu


def benchmark(name, *arguments):
    return printed_by(ROOT / "benchmarks" / f"{name}.py", *arguments)


def test_speed_prints_ratios_with_their_spread_and_the_hardware(tmp_path):
    arguments = ["--names", "tanh", "swiglu", "--dtypes", "bf16", "--powers", "10", "--no-inductor"]
    stdout = benchmark("speed", *arguments, "--json", tmp_path / "s.json")
    figures = json.loads((tmp_path / "s.json").read_text())
    assert stdout.startswith(figures["hardware"])
    assert [row["name"] for row in figures["rows"]] == ["tanh", "swiglu"]
    assert all(0 < low <= mid <= high for low, mid, high in (r["eager"] for r in figures["rows"]))


@pytest.mark.slow
def test_functions_are_checked_against_eager_and_timed_beside_torch_compile():
    stdout = benchmark("functions/__main__", "snake", "--rounds", "3")
    [row] = (line for line in stdout.splitlines() if line.startswith("| snake"))
    assert row.endswith("| 1 |") and "tuned on: geometric mean" in stdout


def test_a3_table_has_every_published_row_with_its_verdict():
    lines = benchmark("a3_table", "--power", "10").splitlines()
    rows = {line.split()[0]: line for line in lines if line[:1].isdigit()}
    assert list(rows) == [str(row.row) for row in replacements()] == list(map(str, range(1, 25)))
    assert "+103%" in rows["14"] and "NaN at x=88.75" in rows["5"]


def test_a3_table_compares_kernels_and_not_their_launches(monkeypatch):
    def seconds(program, settings):
        return 3e-6 if any(node.op == "exp" for node in program.nodes) else 5e-6

    queued_cpu(monkeypatch, seconds)
    *_, [gain], _ = a3_table.measure(replacements()[0], torch.device("cpu"), 10)
    assert gain == "+67% (+67 to +67)"


@pytest.mark.parametrize(
    "device", [pytest.param(d, marks=getattr(pytest.mark, d)) for d in ("cuda", "npu")]
)
def test_attention_is_timed_on_an_accelerator(device):
    assert "speed over the original" in benchmark("attention")


def test_device_check_outlasts_a_crash_and_a_hang(tmp_path):
    plan = [
        Step("Crash", ["-c", "import os; print('before'); os.abort()"], 10),
        Step("Hang", ["-c", "import signal, time; signal.signal(2, 1); time.sleep(99)"], 1),
        Step("Last", ["-c", "import os; print(os.getcwd() + '/tests/x.py')"], 20),
    ]
    assert not check_device.check([sys.executable], plan, tmp_path / "check.txt", 20)
    text = (tmp_path / "check.txt").read_text()
    endings = ["Crash: failed with status -6", "Hang: ran out of time", "Last: passed", "before"]
    assert all(ending in text for ending in endings) and "\ntests/x.py" in text


def test_device_check_names_every_file_that_has_a_device_test():
    files = (file for file in Path(check_device.ROOT, "tests").rglob("test_*.py"))
    marked = [f for f in files if re.search(r'mark\.(cuda|npu)|\("cuda", "npu"\)', f.read_text())]
    listed = tuple(str(check_device.ROOT / path) for path in check_device._DEVICE_TESTS)
    assert marked and [file for file in marked if not str(file).startswith(listed)] == []
