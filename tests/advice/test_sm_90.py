"""`advise --target sm_90`, on stock Triton's compiler."""

import json
import shutil
from pathlib import Path

import pytest

from autoselect.backends.targets import sm90
from autoselect.core import triton_internals
from tests import processes
from tests.advice.kernels import LOAD, advise, apply, kernel

needs_stock_triton = pytest.mark.skipif(
    triton_internals.has_ascend_backend(), reason="triton-ascend has no NVIDIA compiler"
)
SASS = """
        /*0000*/ MOV R1, c[0x0][0x28] ;
.L_x_0:
        /*0010*/ FADD R0, R0, R1 ;
        /*0020*/ FADD R0, R0, R1 ;
        /*0030*/ FADD R0, R0, R1 ;
        /*0040*/ @P0 BRA `(.L_x_0) ;
.L_x_1:
        /*0050*/ HGMMA.64x64x16.F32.BF16 R24, gdesc[UR4], R24 ;
        /*0060*/ @!P1 BRA `(.L_x_2) ;
.L_x_2:
        /*0070*/ @P0 BRA `(.L_x_1) ;
        /*0080*/ EXIT ;
.L_x_3:
        /*0090*/ BRA `(.L_x_3);
        /*00a0*/ NOP;
"""


def test_main_loop_is_the_longest_with_a_matrix_product_or_else_the_longest():
    work = sm90.read_sass(SASS).work
    assert (work.main_loop, work.instructions) == (2, 10)
    assert sm90.read_sass(SASS.replace("HGMMA", "FMUL")).work.main_loop == 3


def test_target_says_what_it_needs(monkeypatch):
    monkeypatch.setattr(triton_internals, "nvidia_tool", lambda name: None)
    Path("k.py").write_text(kernel(LOAD))
    with pytest.raises(sm90.ToolchainError, match="needs stock Triton"):
        advise("k.py", "--target", "sm_90")


@needs_stock_triton
@pytest.mark.slow
def test_value_of_a_scalar_is_asked_for_before_a_patch_rests_on_it():
    Path("k.py").write_text(kernel(LOAD, "tl.store(O + c, tl.exp2(x * s * 3.0))"))

    def report(*flags):
        options = ["--target", "sm_90", "--dtype", "bf16", "--format", "json", *flags]
        return json.loads(processes.cli("advise", "k.py", *options, cwd=Path.cwd()).stdout)

    [finding] = report("--arg", "s=fp32")["findings"]
    assert (finding["needs"], finding["patch"]) == (["--arg s=VALUE"], None)
    assert "between 2^-24 and 128" in finding["message"] and finding["origin"] == "derived"
    [extreme] = report("--arg", "s=1e6")["findings"]
    assert (extreme["condition"], extreme["patch"]) == ("moderate", None)
    stated = report("--arg", "s=0.5")
    [count] = stated["kernels"][0]["counts"]
    assert count["after"] < count["before"] and not count["is_main_loop"]
    apply(stated["findings"][0]["patch"].encode(), Path.cwd())
    again = report("--arg", "s=0.5")
    assert not again["findings"] and again["kernels"][0]["counts"][0]["before"] == count["after"]


@needs_stock_triton
@pytest.mark.slow
def test_patch_refuses_float64_and_lets_an_optional_output_be_none():
    lines = ["t = tl.extra.libdevice.tanh(tl.load(X + c))", "tl.store(X + c, t)"]
    source = kernel(*lines, "if n:", "    tl.store(O + c, t.to(tl.bfloat16))")
    source = source.replace("tl.store(X + c, t)", "tl.store(s + c, t)")
    Path("k.py").write_text(source.replace("n, s)", "n: tl.constexpr, s)"))

    def run(*flags):
        options = ["--target", "sm_90", "--dtype", "bf16", "--arg", "X=*fp32", *flags]
        return processes.cli("advise", "k.py", *options, cwd=Path.cwd()).stdout

    apply(run("--diff").encode(), Path.cwd())
    assert "tanh_approx" in Path("k.py").read_text()
    assert "1 compiled" in run("--arg", "O=None", "--arg", "n=False")
    assert "did not compile: CompileTimeAssertionFailure" in run("--arg", "X=*fp64")


@needs_stock_triton
@pytest.mark.slow
def test_patched_attention_is_shorter_and_holds_on_masks_and_a_negative_scale():
    source = (processes.ROOT / "benchmarks" / "invention" / "kernels.py").read_text()
    Path("before.py").write_text(source.partition("@triton.jit\ndef swiglu")[0])
    shutil.copy("before.py", "after.py")
    stated = ["D=64", "BM=128", "BN=64", "num_warps=8", "scale=0.125", "cap=50.0"]
    options = ["--target", "sm_90", "--dtype", "bf16", *(f"--arg={each}" for each in stated)]
    patch = processes.cli("advise", "after.py", "--diff", *options, cwd=Path.cwd()).stdout
    apply(patch.encode(), Path.cwd())
    after = Path("after.py").read_text()
    assert "tl.sigmoid(scores" not in after and "= libdevice.tanh" not in after
    files = [str(Path(name).resolve()) for name in ("before.py", "after.py")]
    command = ["-m", "benchmarks.invention.values", *files]
    printed = processes.run(command, cwd=processes.ROOT, env={"TRITON_INTERPRET": "1"}).stdout
    assert printed.count("of the tolerance") == 3
