"""Runs tests/interpreted in processes that have TRITON_INTERPRET=1 from the start."""

import re

import pytest

from tests.processes import ROOT, finish, start

FILES = sorted((ROOT / "tests" / "interpreted").glob("test_*.py"))


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_under_the_interpreter(file, tmp_path):
    command = ["-m", "pytest", "-q", "-p", "no:cacheprovider", f"--basetemp={tmp_path / 't'}", file]
    done = finish(start(command, env={"TRITON_INTERPRET": "1"}, cwd=ROOT))
    assert re.search(r"\d+ passed", done.stdout)
