"""A patch rests on no guess, and no inexact one feeds a step that its last bit can decide."""

import shlex
from pathlib import Path

import pytest

from tests.advice.kernels import IMPORTS, LOAD, advise, diff, kernel, report

RATIO = "y = tl.exp(x) / (1 + tl.exp(x))"
STORE = "tl.store(O + c, y)"
BY_LENGTH = "y = x / tl.sqrt(d)[None]"


def findings(*lines, after="", flags=()):
    Path("k.py").write_text(kernel(*lines) + after)
    return report("k.py", *flags)["findings"]


def launch(*dtypes):
    made = (f"    k[(1,)](x, torch.empty(9, dtype=torch.{d}), 3, 0.5)\n" for d in dtypes)
    return "def run(x):\n" + "".join(made)


@pytest.mark.parametrize(
    ("lines", "needs"),
    [
        ([LOAD, RATIO, STORE], ["--dtype fp32"]),
        (["x = tl.load(X + c)", RATIO, STORE], ["--dtype fp32"]),
        (["x = tl.load(X + c) * n", RATIO, STORE], ["--dtype fp32"]),
        ([LOAD, "y = x / tl.sqrt(n)[None]", STORE], ["--dtype fp32", "--arg n=i32"]),
    ],
)
def test_finding_names_the_flags_that_admit_its_patch(lines, needs):
    [finding] = findings(*lines)
    assert (finding["patch"], finding["needs"]) == (None, needs) and finding["after"]
    assert f"add `{' '.join(needs)}`" in finding["message"]
    left_out = advise("k.py", "--diff")
    assert not left_out.stdout and needs[0] in left_out.stderr
    [finding] = findings(*lines, flags=shlex.split(" ".join(needs)))
    assert finding["patch"] and not finding["needs"]


@pytest.mark.parametrize(
    ("dtypes", "is_patched"),
    [
        (["float16", "float32"], True),
        (["int8"], False),
        (["float8_e4m3fn"], False),
        (["float32", "uint8"], False),
    ],
)
def test_every_launch_must_store_a_float(dtypes, is_patched):
    [finding] = findings(LOAD, RATIO, STORE, after=launch(*dtypes), flags=["--dtype", "fp32"])
    assert finding["kind"] == "unsafe" and bool(finding["patch"]) == is_patched


def test_launch_states_a_type_but_another_functions_dtype_does_not():
    [finding] = findings(LOAD, RATIO, STORE, after=launch("float16"))
    assert finding["patch"]
    [finding] = findings(LOAD, RATIO, STORE, after=launch("float16").replace("torch.empty", "pack"))
    assert (finding["patch"], finding["needs"]) == (None, ["--dtype fp32"])


@pytest.mark.parametrize(
    ("numerator", "is_patched"),
    [("*fp32", True), ("*fp64", False), ("*fp8e4nv", False)],
)
def test_quotient_of_a_type_that_was_not_gated_is_left_alone(numerator, is_patched):
    lines = "x, d = tl.load(X + c), tl.load(O).to(tl.float32)", BY_LENGTH, STORE
    Path("k.py").write_text(kernel(*lines))
    assert bool(diff("k.py", "--arg", f"X={numerator}")) == is_patched


def test_cast_to_float64_is_seen():
    Path("k.py").write_text(
        kernel("x, d = tl.load(X + c).to(tl.float64), tl.load(O)", BY_LENGTH, STORE)
    )
    assert not diff("k.py")


def test_choice_is_not_exact_since_its_forms_differ_in_the_sign_of_zero():
    loads = "x, z = tl.load(X + c).to(tl.float16), tl.load(X).to(tl.float16)"
    lines = loads, "y = tl.where(x < z, x, z)  # autoselect: no-nan"
    [finding] = findings(*lines, STORE, flags=["--arg", "O=*fp16"])
    assert "tl.minimum(" in finding["patch"]
    assert not findings(*lines, "tl.store(O + c, 1 / y > 0)", flags=["--arg", "O=*fp16"])


def test_helper_is_patched_only_if_every_kernel_that_calls_it_allows():
    def source(second):
        kernels = "".join(
            f"@triton.jit\ndef k{number}(X, {out}):\n    tl.store({out}, {use})\n"
            for number, (out, use) in enumerate([("A", "gate(tl.load(X))"), ("B", second)])
        )
        return f"{IMPORTS}@triton.jit\ndef gate(x):\n    return {RATIO[4:]}\n{kernels}"

    flags = ["--arg", "X=*fp32", "--arg", "A=*fp32"]
    Path("k.py").write_text(source("gate(tl.load(X)) * 2"))
    [finding] = report("k.py", *flags)["findings"]
    assert (finding["patch"], finding["needs"]) == (None, ["--dtype fp32"])
    assert diff("k.py", *flags) and not diff("k.py", *flags, "--arg", "B=*u8")
    Path("k.py").write_text(source("gate(tl.load(X)) > 0.5"))
    assert not diff("k.py", *flags)
