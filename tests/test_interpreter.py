"""Runs tests/interpreted in processes that have TRITON_INTERPRET=1 before they import Triton."""

import re

import pytest

from tests.processes import ROOT, forked

FILES = sorted((ROOT / "tests" / "interpreted").glob("test_*.py"))


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_under_the_interpreter(file, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    command = ["-m", "pytest", "-q", "-p", "no:cacheprovider", f"--basetemp={tmp_path / 't'}", file]
    done = forked(command, env={"TRITON_INTERPRET": "1"})
    assert re.search(r"\d+ passed", done.stdout)
