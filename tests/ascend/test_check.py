"""Which failures to compile are a kernel's own, and so fail `--check`."""

from pathlib import Path

import pytest

from autoselect.tools.advice import broken
from autoselect.tools.advice.files import Files
from autoselect.tools.advice.findings import Request
from autoselect.tools.advice.stated import from_flags
from autoselect.tools.advice.trials import Trials
from tests.advice.kernels import FIRST, LOAD, kernel
from tests.processes import cli

pytestmark = pytest.mark.ascend_compiler

MISSPELT = "tl.store(O + c, tl.lod(X + c))"
RESHAPED = (LOAD, "tl.store(O, tl.sum(tl.reshape(x, (ROWS, 4))))")
EVERY_TYPE = ["X=*fp32", "O=*fp32", "n=5"]


def source(*lines):
    text = kernel(*lines).replace("n, s)", "n, ROWS: tl.constexpr)")
    return text.replace('raise SystemExit("this file must not be run")', "from absent import Q, f")


@pytest.mark.parametrize(
    ("lines", "flags", "is_its_own"),
    [
        ([MISSPELT], [], True),
        (["if n > 0:", f"    {MISSPELT}"], [], True),
        (["tl.store(O + c, tl.load(X + c, msk=c < n))"], [], True),
        (["tl.store(O + c, tl.load(X + tl.arange(0, 64)))"], ["ROWS=1"], True),
        (RESHAPED, [*EVERY_TYPE, "ROWS=3"], True),
        (RESHAPED, EVERY_TYPE, False),
        (["tl.store(O + c, tl.load(X + c) << 1)"], ["X=*fp32"], False),
        (["if ROWS > 2:", f"    {MISSPELT}"], [], False),
        (["if Q:", f"    {MISSPELT}"], [*EVERY_TYPE, "ROWS=3"], False),
        (["tl.store(O + c, f(c))"], [*EVERY_TYPE, "ROWS=3"], False),
        (["tl.store(O + c, tl.extra.cann.libdevice.newer(c))"], [*EVERY_TYPE, "ROWS=3"], False),
    ],
)
def test_failure_is_the_kernels_own_unless_a_guess_or_a_name_may_explain_it(
    tmp_path, lines, flags, is_its_own
):
    (path := tmp_path / "k.py").write_text(source(*lines))
    [function] = Files().functions(path)
    compiler = Trials(function, Request("float32", "default", from_flags(flags), True, False))
    assert not compiler.run()[0]
    assert bool(broken.fault(compiler, False)) == is_its_own, compiler.failures[0][1]


@pytest.mark.slow
def test_check_fails_on_a_broken_kernel_and_only_warns_of_a_wrong_guess(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("guessed.py").write_text(source(*RESHAPED))
    done = cli("advise", ".", "--check")
    assert "none compiled" in done.stdout and "1 of 1 kernels, which did not" in done.stderr
    Path("misspelt.py").write_text(source(MISSPELT))
    told = cli("advise", ".", "--check", status=1).stderr
    assert f"--check failed: misspelt.py:{FIRST - 2}: k cannot compile: " in told and "lod" in told
