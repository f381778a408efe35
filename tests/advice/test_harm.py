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
    assert "not integers or fp8: `O`" in finding["message"]
    left_out = advise("k.py", "--diff")
    assert "not integers or fp8: `O`" in left_out.stderr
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


FLOAT_OUT = ["--arg", "O=*fp32"]


@pytest.mark.parametrize(
    ("made", "is_doubted"),
    [
        ("q = torch.empty(9, dtype=torch.int8 if x else torch.float16)", True),
        ("q = x.half()\n    if x:\n        q = x.to(torch.uint8)", True),
        ("whole = x.long()\n    q = whole.view(-1)", True),
        ("q = torch.empty(9, dtype=SMALL)\n    #\nSMALL = torch.float8_e4m3fn", True),
        ("q = x\n    #\nrun(torch.empty(9, dtype=torch.int8))", True),
        ("q = make()\n    #\ndef make():\n    return torch.zeros(9).char()", True),
        ("ids = x.long()\n    q = torch.empty_like(x)", False),
    ],
)
def test_dtype_does_not_speak_for_a_tensor_that_the_launch_may_make_an_integer(made, is_doubted):
    before, _, rest = made.partition("\n    #")
    after = f"def run(x):\n    {before}\n    k[(1,)](x, pad(q), 3, 0.5){rest}\n"
    [finding] = findings(LOAD, RATIO, STORE, after=after, flags=["--dtype", "fp32"])
    assert finding["needs"] == ["--arg 'O=*fp32'"] * is_doubted
    assert bool(finding["patch"]) != is_doubted and diff("k.py", *FLOAT_OUT)


@pytest.mark.parametrize(
    ("file", "other", "needs"),
    [
        ("k.py", "def more(x):\n    wrap_triton(k)[(1,)](x, x, 3, 0.5)", ["--dtype fp32"]),
        ("k.py", "fast = k\nfast[(1,)](x, x.to(torch.int8), 3, 0.5)", ["--arg 'O=*fp32'"]),
        ("use.py", "from k import k as f\nf[(1,)](x, pad(x.char()), 3, 0)", ["--arg 'O=*fp32'"]),
        ("use.py", "import k as m\nm.k[(1,)](x, y, 3, 0.5)", ["--dtype fp32"]),
        ("k.py", "def more(k):\n    return k.int()", []),
    ],
)
def test_any_other_mention_of_a_kernel_is_a_caller_that_states_nothing(file, other, needs):
    Path("k.py").write_text(kernel(LOAD, RATIO, STORE) + launch("float32"))
    with Path(file).open("a") as text:
        text.write(other)
    [finding] = report(".")["findings"]
    assert finding["needs"] == needs and bool(finding["patch"]) != bool(needs)


def test_helper_that_is_also_passed_as_an_argument_is_not_patched():
    helper = f"@triton.jit\ndef gate(x):\n    return {RATIO[4:]}\n"
    source = kernel(LOAD, "tl.store(O + c, gate(x))") + helper
    Path("k.py").write_text(source)
    assert diff("k.py")
    Path("k.py").write_text(f"{source}quantise[(1,)](x, PROLOGUE=gate)\n")
    assert not diff("k.py")


@pytest.mark.parametrize(("last", "is_patched"), [("tl.bfloat16", True), ("tl.int8", False)])
def test_every_autotune_configuration_counts(last, is_patched):
    table = (
        f"triton.Config({{'n': n, 's': s}}) for s in (tl.float16, {last}) for n in {[*range(20)]}"
    )
    source = kernel(LOAD, RATIO, "tl.store(O + c, y.to(s))").replace("s):", "s: tl.constexpr):")
    Path("k.py").write_text(source.replace("@triton", f"@triton.autotune([{table}], [])\n@triton"))
    assert bool(diff("k.py")) == is_patched
