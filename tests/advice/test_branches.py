"""Advice on a kernel with branches: overflows along each path, and nothing where it is off."""

import textwrap

import pytest

from autoselect.tools.advice.files import Files
from autoselect.tools.advice.hazards import find_hazards
from autoselect.tools.advice.live_branches import Branches
from autoselect.tools.advice.stated import Type
from tests.advice.kernels import IMPORTS, LOAD, report

SIGNATURE = "def k(X, O, B, n, F: tl.constexpr = False, G: tl.constexpr = False):"
SOFTPLUS = "tl.log(1 + tl.exp(x))"
STORE = f"tl.store(O + c, {SOFTPLUS})"
HELPERS = f"""
FAST = tl.constexpr(2)
@triton.jit
def softplus(x):
    return {SOFTPLUS}  # softplus
@triton.jit
def activate(x, ON: tl.constexpr):
    if not ON:
        return x
    return softplus(x)  # activate
"""


def write(tmp_path, *lines, after=""):
    body = textwrap.indent("\n".join(["c = tl.arange(0, 1024)", LOAD, *lines]), "    ")
    path = tmp_path / "k.py"
    path.write_text(f"{IMPORTS}@triton.jit\n{SIGNATURE}\n{body}\n{HELPERS}{after}\n")
    return path


def unsafe(path, *launches):
    kernel = Files().functions(path)[0]
    found = find_hazards(kernel, lambda load: "float32", Branches(kernel, launches or [{}]))
    return [path.read_text().splitlines()[hazard.syntax.lineno - 1].strip() for hazard in found]


def comments_off(path, *launches):
    branches = Branches(Files().functions(path)[0], launches)
    lines = enumerate(path.read_text().splitlines(), 1)
    off = (text for number, text in lines if branches.is_off(str(path), number))
    return {text.partition("# ")[2] for text in off} - {""}


@pytest.mark.parametrize(
    "lines",
    [
        ["if F:", "    x = x * 2"],
        ["if F:", "    x += tl.load(B + c)", "else:", "    x -= tl.load(B + c)"],
        ["x = x * 2 if F else x - n"],
        ["if n > 0:", "    x = x * 2"],
        ["if tl.sum(x, 0) > 0:", "    x = x * 2"],
        ["if F:", "    x = tl.maximum(x, 0.0)"],
        ["if F:", "    x = tl.sigmoid(x)", "elif G:", "    x = x * 0.01"],
        ["if tl.load(B) == 0:", "    return"],
        [f"if n == {k}:\n    x = x + {k}" for k in range(12)],
        [f"if tl.load(B + {k}):\n    x = x + {k}" for k in range(12)],
    ],
)
def test_overflow_is_found_once_after_a_branch(tmp_path, lines):
    assert unsafe(write(tmp_path, *lines, STORE)) == [STORE]


@pytest.mark.parametrize(
    "lines",
    [
        ["if F:", "    x = tl.minimum(x, 20.0)", STORE],
        ["if F:", "    x = tl.minimum(x, 20.0)", "tl.store(O + c, softplus(x))"],
        ["x = tl.clamp(x, -20.0, 20.0) if F else x", STORE],
        ["if tl.max(x, 0) > 20:", "    x = x * 0.01", STORE],
        ["if tl.max(x, 0) > 20:", "    return", STORE],
        ["if tl.max(tl.cumsum(x, 0), 0) > 20:", "    return", STORE],
        ["limit = tl.load(B)", "if limit < 20:", f"    {STORE}"],
        ["if tl.max(x, 0) < 20:", "    tl.store(O + c, softplus(x))"],
        [f"tl.store(O + c, x if tl.max(x, 0) > 20 else {SOFTPLUS})"],
        [f"y = {SOFTPLUS}", "if tl.max(x, 0) > 20:", "    y = x", "tl.store(O + c, y)"],
        [f"y = {SOFTPLUS}", "if F:", "    tl.store(O + c, tl.where(x > 20, x, y))"],
        ["if not F:", "    x = tl.sigmoid(x)", "if F:", "    return", STORE],
        ["if G != 1:", "    x = tl.sigmoid(x)", "if G == 2:", f"    {STORE}"],
    ],
)
def test_value_that_each_path_keeps_in_range_gets_no_warning(tmp_path, lines):
    assert unsafe(write(tmp_path, *lines)) == []


def test_sum_that_a_loop_carries_is_judged(tmp_path):
    lines = "y = x", "for i in range(n):", f"    y += {SOFTPLUS}", "tl.store(O + c, y)"
    assert unsafe(write(tmp_path, *lines)) == [f"y += {SOFTPLUS}"]


@pytest.mark.parametrize("loop", ["", "for i in range(n):\n  "])
def test_clamp_counts_only_in_launches_that_turn_it_on(tmp_path, loop):
    path = write(tmp_path, f"{loop}if F:", "    x = tl.minimum(x, 20.0)", STORE)
    assert unsafe(path, {"F": True}) == []
    assert unsafe(path, {"F": True}, {"F": False}) == [STORE]


def test_flags_of_different_launches_are_not_mixed(tmp_path):
    path = write(tmp_path, "if F:", "    x = tl.sigmoid(x)", "if G:", f"    {STORE}")
    assert unsafe(path, {"F": True, "G": True}, {"F": False, "G": False}) == []
    assert unsafe(path, {"F": False, "G": True}) == [STORE]


@pytest.mark.parametrize(
    ("test", "launch", "off"),
    [
        ("F", {"F": False}, {"body"}),
        ("F", {"F": True}, {"else"}),
        ("F", {}, set()),
        ("F and G", {"G": False}, {"body"}),
        ("not (F and G)", {"G": False}, {"else"}),
        ("F or G", {"G": False}, set()),
        ("F > 0.0", {"F": 0.0}, {"body"}),
        ("F % 16 == 0", {"F": 24}, {"body"}),
        ("F in ('gelu', 'silu')", {"F": "relu"}, {"body"}),
        ("F == FAST", {"F": 1}, {"body"}),
        ("F == tl.float16", {"F": Type("fp16")}, {"else"}),
        ("B is not None", {"B": None}, {"body"}),
        ("B is None", {"B": Type("*fp32")}, {"body"}),
        ("UNREAD", {"UNREAD": False}, {"body"}),
        ("n > 0", {"n": 0}, set()),
    ],
)
def test_known_value_turns_a_branch_off(tmp_path, test, launch, off):
    path = write(tmp_path, f"if {test}:", "    x = 1  # body", "else:", "    x = 2  # else")
    assert comments_off(path, launch) == off


@pytest.mark.parametrize(
    ("lines", "off"),
    [
        (["if not F:", "    return", "x = 1  # late"], {"late"}),
        (["if not F:", "    if n:", "        return", "x = 1  # late"], set()),
        (["H: tl.constexpr = not F", "if not H:", "    x = 1  # body"], {"body"}),
        (["if n:", "    F = True", "if F:", "    x = 1  # body"], set()),
        (["for i in range(n):", "    if F:", "        x = 1  # body", "    F = True"], set()),
        (["if F:", "    x = softplus(x)"], {"softplus"}),
        (["x = softplus(x) if F else x"], {"softplus"}),
        (["x = activate(x, F)"], {"activate", "softplus"}),
        (["x = activate(x, F) + activate(x, ON=G)"], set()),
    ],
)
def test_flag_is_followed_through_returns_variables_and_helpers(tmp_path, lines, off):
    assert comments_off(write(tmp_path, *lines), {"F": False}) == off


@pytest.mark.parametrize(
    ("after", "flags", "is_advised"),
    [
        ("", [], True),
        ("", ["--arg", "F=False"], False),
        ("k[(1,)](x, y, b, 4, False)", [], False),
        ("k[(1,)](x, y, b, 4)", [], True),
        ("k[(1,)](x, y, b, 4, False)\nk[(1,)](x, y, b, 4, True)", [], True),
        ("k[(1,)](x, y, b, 4, False)\nalias = k", [], True),
    ],
)
def test_branch_that_is_off_has_no_findings_and_no_sites(tmp_path, after, flags, is_advised):
    line = "tl.store(O + c, tl.exp(x) / (1 + tl.exp(x)) + activate(x, True) if F else x)"
    told = report(write(tmp_path, line, after=after), "--all", *flags)
    assert (bool(told["findings"]), bool(told["sites"])) == (is_advised, is_advised)
