"""Recording under triton-ascend, and advice from the record."""

import json

import pytest

from tests.processes import cli
from tests.recording.programs import calls_by, run, write
from tests.recording.test_launches import TUNED

pytestmark = [pytest.mark.ascend_compiler, pytest.mark.slow]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_recorded_int64_shows_a_scalar_loop_that_the_guess_hides():
    write(
        """
        @triton.jit
        def below(ids, out, n):
            c = tl.arange(0, 1024)
            tl.store(out + c, tl.where(tl.load(ids + c) < n, 1.0, 0.0))

        def launch(ids, out):
            below[(1,)](ids, out, 7)

        launch(torch.arange(1024), torch.empty(1024))
        """
    )
    run()

    def kinds(*flags):
        told = json.loads(cli("advise", "program.py", "--format", "json", *flags).stdout)
        return [finding["kind"] for finding in told["findings"]]

    assert "scalar" not in kinds() and "scalar" in kinds("--launches", "launches.json")


def test_cached_launches_of_libentry_are_counted_with_and_without_selection():
    write(
        TUNED
        + """
import pytest
from tests.stand_ins.ascend import npu_backend
npu = npu_backend(pytest.MonkeyPatch(), computes=False)
torch.npu = npu.api
npu.api.device_count, npu.api.is_initialized = lambda: 1, lambda: False
from triton.runtime.libentry import libentry

entry = libentry()(tuned(k))
for _ in range(3):
    entry[grid](x, 2)
assert len(asked) == 5

from autoselect import autoselect
from autoselect.kernel import devices, selected
selected.target_for = lambda jit, tensors: devices.Accelerator(npu)
chosen = autoselect(libentry()(tuned(k)))
for _ in range(4):
    chosen[grid](x, 3)
k[(1,)](x, 4, multibuffer=False)
"""
    )
    run(INTERPRETS="0")
    assert calls_by("n", "N") == {(2, 4, 8): 3, (3, 4, 8): 4, (4, 8, 1): 1}
