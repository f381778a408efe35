"""`make check-device`, on the stand-in driver. No time in its file is a measurement."""

import re
import sys

import pytest

from tests import processes
from tests.processes import ROOT

pytestmark = pytest.mark.ascend_compiler


def test_every_step_runs_and_lands_in_one_file(tmp_path):
    file, python = tmp_path / "check.txt", f"{sys.executable} -m tests.stand_ins.python_on_a3"
    command = ["-m", "benchmarks.check_device", "--short", "--python", python, "-o", file]
    processes.run(command, cwd=ROOT)
    text = file.read_text()
    assert re.findall(r"^[\w ]+: (.+), in \d+ s$", text, re.M) == ["passed"] * 4
    assert len(re.findall(r"^\d+ +\w+ +(?:fp|bf)\d\d .* \+[\d-]+% ", text, re.M)) == 24
    assert "on Ascend910_9382" in text and "[npu-races_an_op] PASSED" in text
    assert "npu_rms_norm won" in text and str(ROOT) not in text
