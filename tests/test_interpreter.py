"""Runs tests/interpreted in processes that have TRITON_INTERPRET=1 before they import Triton."""

import re

import pytest

from tests.processes import ROOT, forked

FILES = sorted((ROOT / "tests" / "interpreted").glob("test_*.py"))
# Few processes, since each has to import Dynamo and Triton anew.
GROUPS = {
    "generated kernels": [file for file in FILES if file.stem in ("test_variants", "test_reach")],
    "rewritten kernels": [file for file in FILES if file.stem in ("test_chains", "test_integers")],
}
GROUPS["users' kernels"] = sorted(set(FILES).difference(*GROUPS.values()))


@pytest.mark.parametrize(
    "group",
    [
        "generated kernels",
        "users' kernels",
        pytest.param("rewritten kernels", marks=pytest.mark.slow),
    ],
)
def test_under_the_interpreter(group, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    command = ["-m", "pytest", "-q", "-p", "no:cacheprovider", f"--basetemp={tmp_path / 't'}"]
    done = forked([*command, *GROUPS[group]], env={"TRITON_INTERPRET": "1"})
    assert re.search(r"\d+ passed", done.stdout)
