"""How far a chain is followed, and what the rest of the kernel then lets its forms do."""

import pytest

from autoselect.backends.instructions import NVIDIA
from autoselect.formula import text
from autoselect.kernel import chain_forms
from autoselect.kernel.chain_forms import ChainForms
from autoselect.kernel.chains import find_chains
from autoselect.kernel.flow import find_demands
from autoselect.kernel.signatures import Signature
from autoselect.precision.demands import Typed
from autoselect.tools.advice.files import Files
from tests.advice.kernels import LOAD, kernel

HELPERS = """
@triton.jit
def squash(v, by):
    t = v * by
    return tl.sigmoid(t)
@triton.jit
def count(where):
    return tl.atomic_add(where, 1.0)
"""
STORE = "tl.store(O + c, y)"


@pytest.fixture
def functions(tmp_path):
    def read(*lines):
        source = kernel(LOAD, *lines).replace("n, s)", "n, s, KIND: tl.constexpr)")
        (tmp_path / "k.py").write_text(source + HELPERS)
        return Files().functions(tmp_path / "k.py")[:1]

    return read


def spelled(chain, formula):
    return text.one_line(formula, [leaf.text for leaf in chain.leaves])


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (["t = x * s", "y = tl.exp(t)"], ["tl.exp(x * s)"]),
        (["x *= s", "x = x / 3", "y = tl.exp(x)"], ["tl.exp(x * s / 3)"]),
        (["y = squash(x, s) * x"], ["tl.sigmoid(x * s) * x"]),
        (["e = tl.exp(x)", "y = e / (1 + e)"], ["t0 = tl.exp(x); t0 / (1 + t0)"]),
        (["t = x * s", "y = tl.exp(t - tl.max(t, 0))"], ["tl.exp(t - tl.max(t, 0))"]),
        (["t = x * s", "y = tl.exp(t)", "tl.store(X + c, t)"], ["tl.exp(t)"]),
        (["y = tl.exp(x) * s + tl.log(x)"], ["tl.exp(x) * s", "tl.log(x)"]),
        (["t = x * s  # autoselect: keep", "y = tl.exp(t)"], ["tl.exp(t)"]),
        (["t = x * s", "y = tl.exp(t)  # autoselect: moderate"], ["tl.exp(t)"]),
        (["t = x * s", "for i in range(n):", "    y = tl.exp(t)"], ["tl.exp(t)"]),
        (["t = x * s", "if n:", "    t = x", "y = tl.exp(t)"], ["tl.exp(t)"]),
        (
            ["t = x * s", "if KIND == 1:", "    t = x", "if KIND == 2:", "    y = tl.exp(t)"],
            ["tl.exp(x * s)"],
        ),
        (
            ["for i in range(n):", "    tl.store(X, t)", "    t = x * s", "    y = tl.exp(t)"],
            ["tl.exp(t)"],
        ),
        (["y = tl.exp(x * count(O))"], []),
        (["y = tl.exp(x) if n else x"], []),
    ],
)
def test_chain_is_followed_only_through_values_that_nothing_else_reads(functions, lines, expected):
    chains = find_chains(functions(*lines, STORE))
    assert [spelled(chain, chain.written) for chain in chains] == expected


@pytest.fixture
def invented(functions):
    def cheapest(*lines, out="bfloat16", ordinary=("s",)):
        [function] = found = functions(*lines)
        chain = find_chains(found)[0]
        types = {"X": Typed("float32"), "O": Typed(out), "s": Typed("float32", is_scalar=True)}
        demand = find_demands(function, [chain], types)[chain]
        shapes = tuple(() if leaf.is_parameter else (1024,) for leaf in chain.leaves)
        signature = Signature(("float32",) * len(shapes), "float32", shapes)
        forms = ChainForms(chain, signature, demand, ordinary, "default", NVIDIA)
        passed = (pick.form for pick, verdict in forms.invent(forms.judge) if verdict.passed)
        form = next(passed, None)
        return (spelled(chain, chain_forms.formula(chain, form)) if form else ""), form

    return cheapest


CAPPED = "t = s * tl.extra.libdevice.tanh(x / s)"
SOFTMAX = ["p = tl.exp(t - tl.max(t, 0))", "y = p / tl.sum(p, 0)", STORE]


def test_exponent_may_have_an_absolute_error_if_its_scale_is_ordinary_and_its_output_coarse(
    invented,
):
    formula, form = invented(CAPPED, *SOFTMAX)
    assert "rcp_approx" in formula and (form.ordinary, form.finest) == ((0,), "float16")
    assert "approx(tl.exp" not in invented(CAPPED, *SOFTMAX, out="float32")[0]
    assert "approx(tl.exp" not in invented(CAPPED, *SOFTMAX, ordinary=())[0]
    assert "approx(tl.exp" not in invented(CAPPED, *SOFTMAX, "tl.store(X + c, t)")[0]


@pytest.mark.parametrize(
    ("later", "out", "may_be_coarse"),
    [
        ("y", "bfloat16", True),
        ("y * x", "bfloat16", True),
        ("y", "float32", False),
        ("y.to(tl.bfloat16)", "float32", False),
        ("y - x", "bfloat16", False),
        ("tl.exp(y * s)", "bfloat16", False),
    ],
)
def test_error_of_16_bits_is_allowed_only_where_a_rounding_hides_it(
    invented, later, out, may_be_coarse
):
    lines = "y = tl.extra.libdevice.tanh(x)", "tl.store(O, tl.max(y))", f"tl.store(O + c, {later})"
    assert ("tanh_approx" in invented(*lines, out=out)[0]) == may_be_coarse


@pytest.mark.parametrize(
    ("site", "stored", "form"),
    [
        ("tl.exp(x - tl.max(x, 0))", "tl.log(tl.sum(y, 0))", "tl.exp2((x - tl.max(x, 0)) * 1.44"),
        ("tl.exp(x - tl.max(x, 0))", "tl.log(y)", ""),
        ("tl.exp(x)", "tl.dot(y, x)", ""),
        ("tl.sigmoid(x)", "tl.dot(y, x)", "rcp_approx(tl.exp2(x * -1.4426950408889634) + 1.0)"),
        ("tl.sigmoid(x)", "tl.log(tl.dot(y, x))", "rcp_approx(tl.exp2(x * -1.4426950408889634) * "),
        ("tl.sigmoid(x)", "y > 0.5", ""),
    ],
)
def test_small_values_are_flushed_only_where_nothing_brings_them_back(invented, site, stored, form):
    found, _ = invented(f"y = {site}", f"tl.store(O + c, {stored})")
    assert found.startswith(form) and bool(found) == bool(form)


@pytest.mark.parametrize(
    ("carried", "stored"),
    [
        ("y *= tl.where(c > 0, t, 1.0)", "y"),
        ("y = t.to(tl.bfloat16) * y + x", "y"),
        ("y += tl.where(c > 0, t, 1.0)", "tl.exp(y)"),
        ("y *= tl.exp(tl.where(c > 0, t, 1.0))", "y"),
    ],
)
def test_error_that_enters_in_every_pass_gets_no_allowance(invented, carried, stored):
    loop = ["for i in range(n):", "    t = tl.extra.libdevice.tanh(x + i)", f"    {carried}"]
    _, form = invented("y = x", *loop, f"tl.store(O + c, {stored})")
    assert form is None or form.finest == "float32"


def test_exponent_gets_no_allowance_if_its_power_may_cancel(invented):
    power = "y = tl.exp(t + tl.load(X))"
    assert "approx(tl.exp" in invented(CAPPED, power, STORE)[0]
    assert "approx(tl.exp" not in invented(CAPPED, f"{power} - 1.0", STORE)[0]


def test_value_that_is_scaled_later_is_judged_beyond_the_range_of_float16(invented):
    lines = "t = tl.sigmoid(x) * 1e-9", "tl.store(O, t * s)", "tl.store(O + c, t * tl.load(X))"
    assert "tanh_approx" not in invented(*lines, out="float16")[0]


def test_factor_moves_onto_a_scalar_only_if_that_cannot_overflow(invented):
    lines = "y = tl.exp2(x * s * 4.0)", STORE
    assert invented(*lines)[0] == "tl.exp2(x * (s * 4.0))"
    assert invented(*lines, ordinary=())[0] == ""
