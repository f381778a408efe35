"""Warnings. Each expected input is where float32's or float16's exponential overflows."""

import pytest

from autoselect.tools.advice.files import Files
from autoselect.tools.advice.hazards import find_hazards
from autoselect.tools.advice.live_branches import Branches
from tests.advice.kernels import FIRST, LOAD, kernel


def hazards(tmp_path, lines, dtype="float32", helper=""):
    (tmp_path / "k.py").write_text(kernel(*lines) + helper)
    function = Files().functions(tmp_path / "k.py")[0]
    found = find_hazards(function, lambda load: dtype, Branches(function))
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
        ["y = tl.exp(x) * tl.where(c == n, 1.0, 0.0) - s"],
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


@pytest.mark.parametrize("difference", ["x - tl.load(O + c)", "s - x", "(x - tl.load(O)) * s + n"])
@pytest.mark.parametrize(
    "formula",
    [
        "tl.exp(r) / (1 + tl.exp(r))",
        "(tl.exp(r) - tl.exp(-r)) / (tl.exp(r) + tl.exp(-r))",
        "tl.log(1 + tl.exp(r))",
        "tl.log(tl.sigmoid(r))",
    ],
)
def test_overflow_is_found_in_a_difference_of_either_sign(tmp_path, difference, formula):
    found = hazards(tmp_path, [LOAD, f"r = {difference}", f"tl.store(O + c, {formula})"])
    assert [line for line, _ in found] == [2]


def test_overflow_is_found_before_a_subtraction(tmp_path):
    lines = [LOAD, "tl.store(O + c, tl.log(1 + tl.exp(x)) - tl.load(O + c))"]
    assert hazards(tmp_path, lines) == [(1, "inf at x=88.75, expected 88.75")]


@pytest.mark.parametrize(
    "lines",
    [
        ["e = tl.exp(x - tl.load(O))", "y = e / tl.sum(e, 0)"],
        ["e = tl.exp(x + -tl.load(O))", "y = tl.log(tl.sum(e, 0))"],
        ["p = tl.exp(x - tl.load(O))", "y = p / (1 - p) + p / (p + 1e-6)"],
        ["lse = tl.load(O)", "y = tl.log(1 + tl.exp(x - lse))"],
        ["g = tl.load(O)", "y = tl.exp(g - x) * tl.exp(x - g - s)"],
        ["y = tl.where(c[:, None] >= c[None, :], tl.exp(x[:, None] - x[None, :]), 0.0)"],
        [
            "top = x",
            "for i in range(n):",
            "    top = tl.maximum(top, tl.load(O + i))",
            "y = tl.log(1 + tl.exp(x - top))",
        ],
    ],
)
def test_difference_from_what_may_be_a_maximum_gets_no_warning(tmp_path, lines):
    assert hazards(tmp_path, [LOAD, *lines, "tl.store(O + c, y)"]) == []
