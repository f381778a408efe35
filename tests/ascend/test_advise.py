"""`advise` on Huawei's compiler. One run covers a folder of kernels, as each costs a process."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from autoselect.backends.targets import a3
from autoselect.backends.targets.hivm.machine import Kernel
from autoselect.tools.advice.files import Files
from autoselect.tools.advice.findings import KINDS, Request
from autoselect.tools.advice.trials import Trials
from tests.advice.kernels import FIRST, IMPORTS, LOAD, apply, kernel
from tests.processes import ROOT, cli

pytestmark = pytest.mark.ascend_compiler

STATED = ["--dtype", "fp32", "--arg", "n=i32"]
WIDE = "p = tl.load(X + c).to(tl.int64)"
ROWS = ["i = tl.arange(0, 32)[:, None] * 64 + tl.arange(0, 64)[None, :]", LOAD.replace("c)", "i)")]
TILED = """
@triton.autotune([triton.Config({"B": b}) for b in (1024, 16384, 65536)], key=[])
@triton.jit
def tiled(X, O, n, B: tl.constexpr):
    for j in range(n):
        x = tl.load(X + j * B + tl.arange(0, B)).to(tl.float32)
        tl.store(O + j * B + tl.arange(0, B), tl.exp(x) * x)
"""
SHARED = """
@triton.jit
def add(a, b):
    return a + b  # autoselect: fits-int32
@triton.jit
def of_floats(A):
    tl.store(A + tl.arange(0, 64), add(tl.load(A + tl.arange(0, 64)), 0.75))
"""


def launch(dtype):
    return f"def run(out, n, s):\n    k[(1,)](torch.empty(9, dtype=torch.{dtype}), out, n, s)\n"


FILES = {
    "shared": kernel(WIDE, "tl.store(O + c, add(p, n))") + SHARED,
    "kept": kernel("tl.store(O + c, c % n)  # autoselect: keep"),
    "annotated": kernel("r: tl.tensor = c % n", "tl.store(O + c, r)"),
    "compare": kernel(WIDE, "tl.store(O + c, tl.where(p < n, 1, 0))"),
    "promised": kernel(WIDE, "p += n  # autoselect: fits-int32", "tl.store(O + c, p)"),
    "remainder": kernel("i = tl.load(X + c)", "tl.store(O + c, i % n)"),
    "negative": kernel("i = tl.load(X + c)", "tl.store(O + c, i % n)  # autoselect: fits-24-bits")
    + launch("int32"),
    "period": kernel("tl.store(O + c, c % s)"),
    "aged": kernel(LOAD, "tl.store(O + c, tl.exp(-tl.load(O + c) * tl.load(X)))") + launch("uint8"),
    "gather": kernel("tl.store(O + c, tl.load(O + tl.load(X + c)))"),
    "scatter": kernel("tl.atomic_add(O + tl.load(X + c), 1.0)"),
    "by_row": kernel(*ROWS, "tl.store(O + i, x / tl.sum(x, 1, keep_dims=True))"),
    "by_length": kernel(*ROWS, "tl.store(O + i, x / tl.sqrt(tl.sum(x * x, 1))[:, None])"),
    "by_column": kernel(
        *ROWS, "tl.store(O + i, x / tl.sum(x, 0)[None, :])  # autoselect: moderate"
    ),
    "in_a_loop": kernel(
        *(LOAD, "y = tl.load(O + c).to(tl.float32)", "for j in range(n):", "    x = x / y"),
        "tl.store(O + c, x)",
    ),
    "scaled": kernel(
        LOAD, "tl.store(O + c, tl.exp2(x * tl.load(O).to(tl.float32)).to(tl.bfloat16))"
    ),
    "peak": kernel(LOAD, "tl.store(O + c, tl.maximum(x, x * x))"),
    "peak_promised": kernel(LOAD, "tl.store(O + c, tl.maximum(x, x * x))  # autoselect: no-nan"),
    "silu": kernel(LOAD, "tl.store(O + c, tl.exp2(x) + x * tl.sigmoid(x))  # autoselect: no-nan"),
    "indices": kernel("end = tl.minimum(tl.load(X) + 1, n)", "tl.store(O + c, 1.0, mask=c < end)"),
    "talks": kernel('tl.static_print("noise")', "tl.store(O + c, 1.0)"),
    "refused": kernel(LOAD, "tl.store(O + c, tl.nonsense(tl.exp(x) / (1 + tl.exp(x))))"),
    "tiled": IMPORTS + TILED,
    "guessed": IMPORTS + "\n".join(TILED.split("\n")[2:]),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernels")
    for name, source in FILES.items():
        (folder / f"{name}.py").write_text(source)
    shutil.copy(ROOT / "examples" / "positions.py", folder)
    return folder


def findings(report, name):
    return [found for found in report["findings"] if found["file"] == f"{name}.py"]


def compiled(path):
    a3.keep_source_lines()
    function = Files().functions(path)[-1]
    [trial], _ = Trials(function, Request("float32", "default", {}, True, False)).run()
    return trial


def test_folder_of_kernels(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_DISABLE_LINE_INFO", "1")
    report = json.loads(
        cli("advise", ".", "--format", "json", "--check", *STATED, status=1, cwd=folder).stdout
    )
    told = {
        name: [(f["kind"], f["line"] - FIRST, f["condition"], bool(f["patch"])) for f in found]
        for name in FILES
        if name not in ("tiled", "guessed") and (found := findings(report, name))
    }
    assert told == {
        "shared": [("scalar", 5, None, False)],
        "annotated": [("scalar", 0, None, True)],
        "compare": [("scalar", 1, None, True)],
        "promised": [("scalar", 1, None, True)],
        "remainder": [("scalar", 1, None, False)],
        "negative": [("scalar", 1, None, True)],
        "period": [("scalar", 0, None, False)],
        "by_row": [("faster", 2, "moderate", False)],
        "by_length": [("faster", 2, None, True)],
        "by_column": [("faster", 2, None, True)],
        "in_a_loop": [("faster", 3, "moderate", False)],
        "scaled": [("faster", 1, None, True)],
        "peak": [("faster", 1, "no-nan", False)],
        "peak_promised": [("faster", 1, None, True)],
        "silu": [("faster", 1, None, True)],
        "refused": [("unsafe", 1, None, False)],
    }
    assert findings(report, "period")[0]["needs"] == ["--arg s=i32"]
    kinds = [finding["kind"] for finding in report["findings"]]
    assert kinds == sorted(kinds, key=KINDS.index)

    [tile] = findings(report, "tiled")
    overflow, unbuffered = (finding["message"] for finding in [tile, *tile["related"]])
    assert "512 KiB of 192 (B=65536" in overflow
    assert "only without multi-buffering" in unbuffered and "B=16384" in unbuffered
    assert not findings(report, "guessed")
    kernels = {Path(each["file"]).stem: each for each in report["kernels"]}
    assert [name for name, each in kernels.items() if not each["compiled"]] == ["refused"]
    assert "nonsense" in kernels["refused"]["reason"]
    assert kernels["guessed"]["assumed"] == {"X": "*fp32", "O": "*fp32", "B": "1024"}

    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    patched = [f for f in report["findings"] if f["patch"] and f["kind"] != "unsafe"]
    assert "positions.py" in [finding["file"] for finding in patched]
    for finding in patched:
        apply(finding["patch"].encode(), tmp_path)
        before, after = (compiled(place / finding["file"]).work for place in (folder, tmp_path))
        assert (after.scalar_steps, after.vector) < (before.scalar_steps, before.vector)
        assert not after.loops

    # The patched remainder, run as the compiler left it, has C's sign up to the promised size.
    values = torch.cat([torch.arange(-256, 256), 2**24 - 1 - torch.arange(512)]).int()
    program = Kernel(compiled(tmp_path / "negative.py").compiled.hivm)
    for divisor in (3, 7, 4095):
        out = torch.empty(1024)
        program.launch((1, 1, 1), values, out, divisor, 0)
        assert torch.equal(out, torch.fmod(values, divisor).float())


def test_patch_for_an_unknown_dtype_compiles_when_an_argument_is_the_number_1(tmp_path):
    path = tmp_path / "k.py"
    path.write_text(kernel("tl.store(O + c, tl.exp2(tl.load(X + c) * s))"))
    apply(
        cli(
            "advise", "k.py", "--diff", "--dtype", "bf16", "--arg", "s=fp32", cwd=tmp_path
        ).stdout.encode(),
        tmp_path,
    )
    assert "tl.exp2" not in path.read_text().split("def k")[1].splitlines()[-1]
    assert "1 compiled" in cli("advise", "k.py", "--arg", "s=1", cwd=tmp_path).stdout


def test_example_shows_its_loop_before_and_after_and_all_adds_instructions():
    paths = ["examples/positions.py", "examples/attention.py"]
    text = cli("advise", *paths, "--all", "--arg", "WIDTH=64", cwd=ROOT).stdout
    assert "positions.py:15: scalar: int32 remainder, one element at a time over 2,048" in text
    assert "  + in_window = lanes - lanes // window * window" in text
    assert "+ new_peak = tl.maximum(peak, tl.max(scores, 1), propagate_nan=" in text
    lines = text.splitlines()
    assert any("exp_ln2" in line and "the same program as written" in line for line in lines)
    assert any("reciprocal" in line and "vmul" in line for line in lines)
