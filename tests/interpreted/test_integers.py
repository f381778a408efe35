"""Integer kernels compute what they did when rewritten, on both sides of every limit."""

import os
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from autoselect import autoselect, decisions, explain
from autoselect.backends.triton_source import define
from autoselect.kernel import devices, integer_forms, live, replacement
from autoselect.precision.demands import Typed


@pytest.fixture(autouse=True, scope="module")
def divides_as_the_a3_does():
    """Tiles of int32 are divided in float32."""
    exact = InterpreterBuilder.create_idiv

    def divide(builder, a, b):
        if a.data.dtype != np.int32 or a.data.size == 1:
            return exact(builder, a, b)
        quotient = np.trunc(a.data.astype(np.float32) / b.data.astype(np.float32))
        return TensorHandle(quotient.astype(np.int64).astype(np.int32), a.dtype.scalar)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(InterpreterBuilder, "create_idiv", divide)
        yield


def jit(*lines):
    lines = ["c = tl.arange(0, 16)", *lines]
    source = "def k(X, Y, O, SLOW, n, d, K: tl.constexpr):\n"
    source += "".join(f"    {line}\n" for line in lines)
    return triton.jit(define(source, "k", dict(globals())))


def rewritten(kernel):
    """With every form that needs no promise. A branch that runs as written sets SLOW."""
    types = {"X": Typed("int64"), "Y": Typed("int32"), "O": Typed("int64")}
    types |= {name: Typed("int32", is_scalar=True) for name in "nd"}
    types["K"] = Typed("number", is_scalar=True)
    functions, picks = live.read_kernel(kernel), {}
    for form in integer_forms.find_integer_forms(integer_forms.read(functions[0], types)):
        passage, pick = form.passage(), form.substitution()
        if not form.promise and not any(map(passage.excludes, picks)):
            text = re.sub(
                r"( *)else:  # autoselect: keep", r"\g<0>\n\1    tl.store(SLOW, 1)", pick.text
            )
            picks[passage] = replace(pick, text=text)
    return live.build(functions, replacement.rewrite(functions, picks, None)) if picks else None


def run(kernel, x=9, y=9, n=9, d=7, k=3, grid=2):
    """Each tensor ends at its size, with either sign."""
    steps = torch.tensor([0, 1, 2, 3, 5, 7, 31, 32])
    wide, narrow = (torch.cat([size - steps, steps - size]) for size in (x, y))
    out, slow = torch.zeros(16 * grid, dtype=torch.int64), torch.zeros(1, dtype=torch.int32)
    kernel[(grid,)](wide, narrow.int(), out, slow, n, d, k)
    return out.tolist(), bool(slow)


TILES = st.sampled_from(["a", "b", "e", "c", "o", "tl.load(X + c)", "tl.load(Y + c)"])
DIVISORS = st.sampled_from(["d", "K", "32", "7", "(d * K)"])
VALUES = st.recursive(
    TILES,
    lambda inner: st.one_of(
        st.builds(
            "({} {} {})".format, inner, st.sampled_from("+-*"), inner | st.sampled_from("n3K")
        ),
        st.builds("({} {} {})".format, inner, st.sampled_from(["%", "//", "%"]), DIVISORS),
        st.builds("({0} - {0} // {1} * {1})".format, inner, DIVISORS),
        st.builds("tl.where({} < {}, {}, 5)".format, inner, inner | st.just("n"), inner),
        st.builds("tl.minimum({}, {})".format, inner, inner),
        st.builds("({} >> 3)".format, inner),
        st.builds("(-{})".format, inner),
        st.builds("({} - tl.max({}, 0))".format, inner, inner),
    ),
    max_leaves=3,
)
SIMPLE = st.builds("{} = {}.to(tl.int64)".format, st.sampled_from("ab"), VALUES)
SIMPLE |= st.builds("{} {} {}".format, st.sampled_from("ab"), st.sampled_from(["+=", "*="]), VALUES)
SIMPLE |= st.builds("{0} = {0} {1} {2}".format, st.sampled_from("abe"), st.just("%"), DIVISORS)
HEADERS = st.sampled_from(["if K == 3:", "if n > 20:", "for i in range(2):"])
BLOCKS = st.builds(
    lambda header, body: [header, *(f"    {line}" for line in body)],
    HEADERS,
    st.lists(SIMPLE, min_size=1, max_size=2),
)
BODIES = st.lists(SIMPLE.map(lambda line: [line]) | BLOCKS, min_size=1, max_size=4)
START = [
    "o = tl.program_id(0).to(tl.int64) * 16 + c",
    "a, b, e = tl.load(X + c), o + n, tl.load(Y + c)",
]
LARGEST = {"x": 2**62, "y": 2**31 - 1, "n": 2**31 - 1, "d": 2**28, "k": 2**27}


@settings(max_examples=int(os.environ.get("INTEGER_KERNELS", 20)))
@given(BODIES, st.sampled_from(sorted(LARGEST)))
@example([["a = a % d"]], "x")
@example([["e = e % 7"]], "y")
@example([["e = e % 32"]], "y")
@example([["a = a * n"]], "n")
@example([["for i in range(2):", "    a = a * 3", "    a = a + 1"]], "x")
@example([["b = a * n", "a = b + 1", "tl.store(O + o, a)", "e = e % 7", "a = a % 7"]], "x")
@example([["saved = a", "a = b + 1", "b = a * 3", "a = saved", "a = a * 2 + b"]], "x")
def test_result_is_the_same_on_both_sides_of_each_limit(body, varied):
    lines = [line for statement in body for line in statement]
    kernel = jit(*START, *lines, "tl.store(O + o, a ^ b ^ e)")
    assume(other := rewritten(kernel))

    def falls_back(size):
        result, is_slow = run(other, **{varied: size})
        assert result == run(kernel, **{varied: size})[0]
        return is_slow

    low, high = 40, LARGEST[varied]
    if falls_back(high) > falls_back(low):
        while high - low > 1:
            middle = (low + high) // 2 if high < 4 * low else int((low * high) ** 0.5)
            low, high = (low, middle) if falls_back(middle) else (middle, high)


@pytest.mark.parametrize(
    "lines",
    [
        [
            "for i in tl.static_range(2):",
            "    tl.store(O + c + 16 * i, (a + 1) * 2)",
            "    a = a * 0.5",
        ],
        ["b = a * 3", "x = tl.load(Y + c)", "x = x.to(tl.float32)", "tl.store(O + c, b + a + x)"],
        [
            "if K == 5:",
            "    w = tl.load(X)",
            "b = a * 3",
            "tl.store(O + c, b % w if K == 5 else b)",
        ],
    ],
)
def test_variable_that_changes_its_type_or_may_be_unset_is_left_as_it_is(lines):
    kernel = jit("a = tl.load(X + c)", *lines)
    assert run(rewritten(kernel) or kernel)[0] == run(kernel)[0]


def test_check_fails_for_a_type_that_was_not_expected():
    kernel = jit("tl.store(O + c, (tl.load(X + c) * 3 + d) * 4)")
    results = [torch.zeros(16), torch.zeros(16)]
    for each, out in zip((kernel, rewritten(kernel)), results, strict=True):
        each[(1,)](torch.arange(16) / 4, None, out, torch.zeros(1), 0, 7, 0)
    assert torch.equal(*results)


PAGE = tl.constexpr(32)


@triton.jit
def wrapped(x, period: tl.constexpr = 32):
    return x % period


@pytest.mark.parametrize("value", ["wrapped(c * n)", "c * n % PAGE", "c * n % local"])
def test_constant_that_may_be_edited_or_overridden_is_not_folded_into_a_form(value):
    kernel = jit("local: tl.constexpr = 32", f"tl.store(O + c, {value})")
    function = live.read_kernel(kernel)[0]
    reading = integer_forms.read(function, {"n": Typed("int32", is_scalar=True)})
    [form] = integer_forms.find_integer_forms(reading)
    assert "31" not in form.edit.text


def test_remainder_is_done_in_int32_exactly_as_far_as_the_a3_divides_exactly():
    kernel = jit("tl.store(O + c, tl.load(X + c) % d)")
    assert [run(rewritten(kernel), x=size)[1] for size in (2**24 - 2, 2**24 - 1)] == [False, True]
    careless = jit("tl.store(O + c, tl.load(X + c) % d)  # autoselect: fits-24-bits")
    assert run(rewritten(careless), x=2**27)[0] != run(kernel, x=2**27)[0]


@pytest.mark.skipif(not hasattr(InterpreterBuilder, "create_gather"), reason="it has no gather")
@pytest.mark.parametrize("mask", ["c < 16", "c % 2 == 0", "c > 99", "None if K else c < 9"])
@pytest.mark.parametrize("size", [3, 40, 2000])
def test_load_by_window_gives_what_the_load_gave(mask, size):
    kernel = jit(
        "at = tl.load(X + c) >> 1  # autoselect: keep",
        f"wanted = {mask}",
        "tl.store(O + c, tl.load(Y + 2048 + at, mask=wanted, other=0.0))",
    )
    other, results = rewritten(kernel), []
    assert "load_by_window" in other.fn.__code__.co_names
    indices = torch.randint(-size, size, (16,), generator=torch.Generator().manual_seed(size))
    table = torch.arange(4096, dtype=torch.int32) * 1_048_573  # Some are the bits of a NaN.
    for each in (kernel, other):
        results.append(torch.zeros(16, dtype=torch.int64))
        each[(1,)](indices, table, results[-1], None, 0, 0, 0)
    assert torch.equal(*results)


def test_decorator_checks_each_launch_and_runs_the_original_beyond_a_limit(favour, monkeypatch):
    monkeypatch.setattr(devices.Interpreter, "untimed", None)
    favour("vectorised")
    kernel = jit("o = tl.program_id(0) * 16 + c", "tl.store(O + o, (o + n) % d)")
    selected = autoselect(kernel)
    with explain() as seen:
        for n in (5, 2**24 - 100, 2**24, 2**30 + 1, -(2**30), 6):
            assert run(selected, n=n) == run(kernel, n=n)
    [decision], [region], [skipped] = decisions(), seen.regions, seen.skipped
    assert (region.calls, skipped.calls) == (3, 3) and "too large" in skipped.reason
    assert (
        "+    if magnitude(tl.num_programs(0)) * 16 + magnitude(n) + 15 < 2**24:" in decision.patch
    )
