"""Warnings. Each expected input is where float32's or float16's exponential overflows."""

import pytest

from autoselect.tools.advice.files import Files
from autoselect.tools.advice.hazards import find_hazards
from tests.advice.kernels import FIRST, LOAD, kernel


def hazards(tmp_path, lines, dtype="float32", helper=""):
    (tmp_path / "k.py").write_text(kernel(*lines) + helper)
    function = Files().functions(tmp_path / "k.py")[0]
    found = find_hazards(function, lambda load: dtype)
    return [(hazard.syntax.lineno - FIRST, hazard.example) for hazard in found]


@pytest.mark.parametrize(
    ("lines", "line", "example"),
    [
        (["e = tl.exp(2.0 * x)", "y = (e - 1.0) / (e + 1.0)"], 2, "NaN at x=44.5, expected 1"),
        (["y = tl.log(1 + tl.exp(x))"], 1, "inf at x=88.75, expected 88.75"),
        (["e = tl.exp(x)", "y = e / tl.sum(e, 0)"], 2, "NaN at x=88.75, expected 1"),
        (["y = tl.log(tl.sigmoid(x))"], 1, "-inf at x=-88.75, expected -88.75"),
        (
            ["p = tl.exp(x) / (1 + tl.exp(x))", "y = tl.where(c < n, p, 0.0)"],
            1,
            "NaN at x=88.75, expected 1",
        ),
    ],
)
def test_overflow_is_found_at_its_line_with_an_input(tmp_path, lines, line, example):
    assert hazards(tmp_path, [LOAD, *lines, "tl.store(O + c, y)"]) == [(line, example)]


@pytest.mark.parametrize(
    "lines",
    [
        ["r = 1.0 / (x + 8.0)", "y = r * r + r"],
        ["y = tl.exp(x) * s"],
        ["y = tl.exp(x) * tl.where(c < 0, 1.0, 0.0) * 0.0"],
        ["e = tl.exp(x - tl.max(x, 0))", "y = e / tl.sum(e, 0)"],
        ["m = tl.load(X)", "y = tl.log(tl.exp(x - m) + 1)"],
        ["p = tl.log(1 + tl.exp(x))", "y = tl.where(x > 20, x, p)"],
        ["y = tl.where((s * x <= n) & (c < n), tl.log(1 + tl.exp(s * x)) / s, x)"],
        ["x = tl.minimum(x, 30.0)", "y = tl.exp(x) / (1 + tl.exp(x))"],
        ["y = x", "if tl.max(x, 0) < 20:", "    y = tl.log(1 + tl.exp(x))"],
        ["y = x / tl.sqrt(tl.sum(x * x, 0) / n + s)"],
        ["e = tl.exp(x + -x.max(0))", "y = e / tl.sum(e, 0)"],
        ["y = x", "tl.store(O + c, mask=x < 20, value=tl.log(1 + tl.exp(x)))"],
        ["y = tl.log(1 + tl.exp(x))  # autoselect: keep"],
    ],
)
def test_safe_line_gets_no_warning(tmp_path, lines):
    unsafe = "tl.store(O + c, tl.log(tl.sigmoid(tl.load(O))))"
    found = hazards(tmp_path, [unsafe, LOAD, *lines, "tl.store(O + c, y)"])
    assert [line for line, _ in found] == [0], "only the line that shows the judge at work"


@pytest.mark.parametrize(
    ("use", "is_unsafe"),
    [
        ("softplus(tl.minimum(x, 20.0))", False),
        ("tl.where(x > 20, x, softplus(x))", False),
        ("softplus(x)", True),
        ("softplus(tl.minimum(x, 20.0)) + softplus(x)", True),
        ("softplus(tl.cumsum(x, 0))", True),
    ],
)
def test_helper_is_judged_as_it_is_called(tmp_path, use, is_unsafe):
    helper = "@triton.jit\ndef softplus(v):\n    return tl.log(1 + tl.exp(v))\n"
    found = hazards(tmp_path, [LOAD, f"tl.store(O + c, {use})"], helper=helper)
    assert found == [(4, "inf at v=88.75, expected 88.75")] * is_unsafe


def test_dtype_of_the_load_decides_where_it_overflows(tmp_path):
    lines = ["x = tl.load(X + c)", "tl.store(O + c, tl.log(1 + tl.exp(x)))"]
    assert hazards(tmp_path, lines, "float16") == [(1, "inf at x=11.25, expected 11.25")]
