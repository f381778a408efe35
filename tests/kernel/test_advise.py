import ast
import importlib.util
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from autoselect.errors import InputError
from autoselect.kernel.file_scope import read_file
from autoselect.kernel.sites import find_sites
from tests.processes import cli

HEADER = """\
import triton
import triton.language as tl
from triton.language.extra.libdevice import rsqrt as inverse_root
raise SystemExit("this file must not be run")
LOG2E: tl.constexpr = 1.44269504
power = tl.math.exp2


@triton.jit
def wrapped(v):
    return tl.exp(v)


@triton.jit
def rounds(v):
    return tl.floor(v)


@triton.jit
def kernel(p, N: tl.constexpr):
    i = tl.arange(0, N)
    x, y = tl.load(p + i), tl.load(p + N + i)
"""
FIRST_LINE = HEADER.count("\n") + 1


def write(tmp_path, body):
    path = tmp_path / "kernel.py"
    path.write_text(HEADER + textwrap.indent(body, "    ") + "\n")
    return path


def sites(tmp_path, body):
    found = find_sites(read_file(write(tmp_path, body))[2])
    return [
        f"{s.op.name}.{s.variant}{'!' * s.feeds_rounding}"
        for s in found
        if s.syntax.lineno >= FIRST_LINE
    ]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (
            "z = power(x) + inverse_root(y) + x.abs()",
            ["exp2.builtin", "rsqrt.builtin", "abs.builtin"],
        ),
        ("z = LOG2E * tl.log(x)", ["log2.log_log2e"]),
        ("z = x / (wrapped(-x) + 1.0)", ["silu.quotient"]),
        ("s = tl.sigmoid(x)\nz = s * x", ["sigmoid.builtin", "silu.times_sigmoid"]),
        ("s = tl.sigmoid(x)\nx = x + 1\nz = s * x", ["sigmoid.builtin"]),
        ("s = tl.sigmoid(x)\nfor k in range(N):\n    z = s * x\n    x += z", ["sigmoid.builtin"]),
        ("s = tl.sigmoid(x)\nif N > 1:\n    s = y\nz = s * x", ["sigmoid.builtin"]),
        ("r = 1.0 / y\nz = x * r[:, None]", ["div.plain", "normalise.reciprocal"]),
        ("x /= y[:, None]", ["normalise.divide"]),
        ("z = tl.where(0 < x, x, 0.0)", ["relu.where_positive"]),
        ("z = tl.exp(tl.sqrt(x))", ["exp.builtin", "sqrt.builtin"]),
        ("j = tl.where(i < 0, 0, i) + tl.minimum(i, N)", []),
        ("inverse_root = wrapped\npower = 3\nz = power * x", []),
        ("z = tl.exp2(x)  # autoselect: keep", []),
        ("s = tl.sigmoid(x)  # autoselect: keep\nz = x * s", []),
        (
            "z = tl.log(x) + 1\nb = (z * 8).to(tl.int32)\nw = tl.exp(y)",
            ["log.builtin!", "exp.builtin"],
        ),
        ("z = rounds(tl.log2(x))", ["log2.builtin!"]),
    ],
)
def test_sites_are_found_through_aliases_helpers_and_split_statements(tmp_path, body, expected):
    assert sites(tmp_path, body) == expected


BODY = """\
a = tl.where(x < y, x, y)
b = (tl.exp(x) - tl.exp(-x)) / (tl.exp(x) + tl.exp(-x))
c = 2 * tl.exp2(x.to(tl.float32))   # Déjà vu: this stays.
d = tl.sigmoid(x)
e = tl.where(x > 0, x, 0)"""


def test_advice_lists_safe_and_unsafe_forms_with_inputs_profiles_and_published_gains(tmp_path):
    text = cli("advise", write(tmp_path, BODY), "--target", "a3", "--dtype", "fp16").stdout
    assert f"kernel.py:{FIRST_LINE}: minimum (fp16, assumed)" in text
    assert (
        "unsafe  builtin: tl.minimum(x, y); published gain +57%; "
        "1 at x=1, y=NaN, expected NaN; needs the loose" in text
    )
    assert "warning: unsafe as written: NaN at x=11.25, expected 1" in text
    assert "safe    exp_ln2: tl.exp(x * 0.6931471805599453); published gain +45%" in text
    assert "NaN at x=88.75, expected 1; no profile admits it" in text


@pytest.mark.parametrize(("newline", "encoding"), [("\n", "utf-8"), ("\r\n", "utf-8-sig")])
def test_diff_applies_keeps_layout_and_holds_only_safe_replacements(tmp_path, newline, encoding):
    path = tmp_path / "my kernel.py"
    path.write_bytes(
        write(tmp_path, BODY).read_text().rstrip().replace("\n", newline).encode(encoding)
    )
    before = path.read_bytes().splitlines(keepends=True)
    patch = subprocess.run(
        [sys.executable, "-m", "autoselect", "advise", path.name, "--diff"],
        cwd=tmp_path,
        capture_output=True,
        check=True,
    ).stdout
    subprocess.run(["git", "apply", "-"], input=patch, cwd=tmp_path, check=True)
    after = path.read_bytes().splitlines(keepends=True)
    changed = [new.decode().strip() for old, new in zip(before, after, strict=True) if old != new]
    assert changed == [
        "b = 2 * tl.sigmoid(2 * tl.cast(x, tl.float32)) - 1",
        "c = 2 * tl.exp(x.to(tl.float32) * 0.6931471805599453)   # Déjà vu: this stays.",
        "e = tl.maximum(x, 0).to(x.dtype)",
    ]


@pytest.mark.parametrize(
    ("content", "cause"), [(b"def f(:\n", "line 1: not Python"), (b"\0\xff\xfe", "not Python")]
)
def test_file_that_is_not_python_is_refused(tmp_path, content, cause):
    (tmp_path / "bad.py").write_bytes(content)
    with pytest.raises(InputError, match=cause):
        read_file(tmp_path / "bad.py")


def test_every_kernel_file_of_liger_is_advised_and_still_parses_when_patched(tmp_path):
    spec = importlib.util.find_spec("liger_kernel")
    if spec is None:
        pytest.skip("liger-kernel is not installed")
    package = Path(spec.submodule_search_locations[0])
    files = [
        path.relative_to(package)
        for path in package.rglob("*.py")
        if "triton.jit" in path.read_text()
    ]
    assert len(files) > 40 and any("_ascend" in str(file) for file in files)
    for file in files:
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).write_bytes((package / file).read_bytes())
    assert cli("advise", *files, "--target", "a3", cwd=tmp_path).stdout.count("\n  safe") > 100
    patch = cli("advise", *files, "--target", "a3", "--diff", cwd=tmp_path).stdout
    subprocess.run(["git", "apply", "-"], input=patch, text=True, cwd=tmp_path, check=True)
    patched = [
        file for file in files if (tmp_path / file).read_bytes() != (package / file).read_bytes()
    ]
    assert len(patched) > 5
    assert all(ast.parse((tmp_path / file).read_text()).body for file in patched)
