"""What a kernel asks of the site on its first line, by where that site's value goes."""

import pytest

from autoselect.kernel.flow import find_demands
from autoselect.kernel.sites import find_sites
from autoselect.precision.demands import Typed
from autoselect.tools.advice.files import Files
from tests.advice.kernels import FIRST, LOAD, kernel

HELPERS = """
@triton.jit
def put(where, value):
    tl.store(where, value)
@triton.jit
def sign_and_half(v):
    return v > 0, v * 0.5
@triton.jit
def swapped(a, b):
    return b, a
@triton.jit
def fetch(where):
    return tl.load(where + tl.arange(0, 1024))
"""


@pytest.fixture
def demand(tmp_path):
    def find(site, *lines, out="float32", at=1):
        (tmp_path / "k.py").write_text(kernel(LOAD, site, *lines) + HELPERS)
        functions = Files().functions(tmp_path / "k.py")
        sites = find_sites(functions)
        types = {"X": Typed("float32"), "O": Typed(out)}
        types |= {"n": Typed("int32", is_scalar=True), "s": Typed("float32", is_scalar=True)}
        first = next(site for site in sites if site.syntax.lineno == FIRST + at)
        return find_demands(functions[0], sites, types)[first]

    return find


QUOTIENT, STORE = "q = x / s", "tl.store(O + c, q)"


@pytest.mark.parametrize(
    ("lines", "step"),
    [
        ("tl.store(O + c, tl.where(q >= 1.0, 1.0, 0.0))", "a comparison"),
        ("tl.store(O + c, q == 0.0)", "a comparison"),
        ("tl.store(O + c, x, mask=tl.abs(q) < s)", "a comparison"),
        ("tl.store(O + c, tl.where(q, x, 0.0))", "a mask"),
        ("if tl.max(q, 0):\n    tl.store(O, 1.0)", "a branch"),
        ("tl.store(O + c, q - q % 1.0)", "a remainder or a bitwise step"),
        ("tl.store(O + c, tl.floor(q))", "`floor`"),
        ("tl.store(O, tl.argmax(q, 0))", "`argmax`"),
        ("m, i = tl.max(q, 0, return_indices=True)", "`argmax`"),
        ("tl.store(O + c, tl.sort(q))", "`sort`"),
        ("y = tl.sin(n * q)", "`sin`, where a large angle's last bit decides the result"),
        ("tl.store(O + c, (q + 12582912.0) - 12582912.0)", "a sum that rounds it"),
        ("tl.store(O + c, 1.5 * 2**23 + q)", "a sum that rounds it"),
        ("tl.store(O + c, tl.fma(q, 127.0, 12582912.0))", "a sum that rounds it"),
        ("tl.store(O + c, (q.to(tl.bfloat16) + 192.0) + -192.0)", "a sum that rounds it"),
        ("y = s + q\ntl.store(O + c, y.to(tl.float32) - s)", "a sum that rounds it"),
        ("tl.store(O + c, (q + s + 1.0) + s + 1.0)", None),
        ("y = tl.sum(q, 0, False, tl.int32)", "a cast to int32"),
        ("tl.store(O + c, undefined(q))", "a function that could not be read"),
        ("y = (q * 8).to(tl.int32)", "a cast to int32"),
        ("y = tl.cast(dtype=tl.uint8, input=q)", "a cast to uint8"),
        ("y = q.to(tl.float8e4nv)", "a cast to float8e4nv"),
        ("y = q.to(c.dtype)", "a cast to int32"),
        ("y = q.to(SOME_TYPE)", "a cast to an unknown type"),
        ("t = tl.int8 if n else tl.float16\ny = q.to(t)", "a cast to int8"),
        ("y = q.to(tl.bfloat16, bitcast=True)", "a cast with options"),
        ("tl.store(tl.load(X).to(tl.pointer_type(tl.int8)), q)", "a store of an unknown type"),
        ("y = tl.dot(q, x).to(tl.int8)", "a cast to int8"),
        ("a, b = sign_and_half(q)", "a comparison"),
        ("a, b = swapped(x, q)\ny = a > 0", "a comparison"),
        ("y = x\nfor i in range(n):\n    z = y > 0\n    y = q", "a comparison"),
        ("tl.store(O + c, q)\ny = tl.load(O + c) > 1", "a comparison"),
        ("return q", "a caller that is not known"),
        (
            "y = [q for i in (1, 2)]",
            "code that was not followed, since it uses `[q for i in (1, 2)]`",
        ),
        (STORE, None),
        ("tl.atomic_add(O, tl.sum(q * x, 0))", None),
        ("put(O + c, q.to(X.dtype.element_ty))", None),
        ("tl.store(O + c, tl.where(x > 0, q, 0.0), mask=c < n)", None),
        ("a, b = swapped(x, q)\ny = b > 0", None),
        (f"{STORE}\nq = x\ny = q > 0", None),
    ],
)
def test_step_that_a_last_bit_can_decide_is_found(demand, lines, step):
    assert demand(QUOTIENT, lines).discontinuity == step


@pytest.mark.parametrize("dtype", ["int8", "uint8", "bool", "float8_e4m3fn"])
@pytest.mark.parametrize(
    "store",
    [
        STORE,
        "p = O + n\ntl.store(value=q, pointer=p + c)",
        "put(O + c, q)",
        "tl.atomic_max(O + c, q)",
        "tl.store(tl.make_block_ptr(O, (n,), (1,), (0,), (1024,), (0,)), q)",
        "tl.make_tensor_descriptor(O, [n], [1], [1024]).store([0], q)",
    ],
)
def test_store_is_known_by_the_type_of_its_pointer(demand, store, dtype):
    assert demand(QUOTIENT, store, out=dtype).discontinuity == f"a store of {dtype}"
    assert demand(QUOTIENT, store, out="bfloat16").discontinuity is None


@pytest.mark.parametrize(
    ("stored", "shows"),
    [
        ("1.0 / q", True),
        ("tl.rsqrt(q * s)", True),
        ("x / (q + 1e-6)", False),
        ("x / tl.exp(q)", False),
    ],
)
def test_choice_is_kept_where_the_sign_of_its_zero_would_become_that_of_inf(demand, stored, shows):
    found = demand("q = tl.where(x < 0, 0.0, x)", f"tl.store(O + c, {stored})")
    assert ("the sign of a zero" in str(found.discontinuity)) == shows


WEIGHTS = "q = tl.exp(x - tl.max(x, 0))"


@pytest.mark.parametrize(
    ("site", "stored", "keeps_small"),
    [
        ("q = tl.exp(x)", "q", True),
        ("q = tl.exp(x)", "tl.log(tl.sum(q, 0))", True),
        ("q = tl.exp(x)", "1.0 + q * s", True),
        ("q = tl.exp(x)", "1.0 + tl.sqrt(q)", True),
        ("q = tl.exp(x)", "1.0 + x / q", True),
        ("q = tl.exp(x)", "x / (q + 1.0)", False),
        ("q = tl.exp(x - s)", "tl.log(tl.sum(q, 0))", True),
        (WEIGHTS, "q / tl.sum(q, 0)", True),
        (WEIGHTS, "tl.log(tl.sum(q * x, 0))", True),
        (WEIGHTS, "tl.log(tl.sum(q, 1))", True),
        (WEIGHTS, "tl.log(tl.sum(tl.trans(q), 0))", True),
        ("q = tl.exp(x - tl.max(x))", "tl.log(tl.sum(q, 0))", True),
        ("q = tl.exp(x - tl.maximum(x, s))", "tl.log(tl.sum(q, 0))", True),
        ("q = tl.exp(x - tl.maximum(tl.max(x, 0), s))", "tl.dot(q, x)", True),
        (WEIGHTS, "tl.sum(q, 1)", True),
        (WEIGHTS, "tl.log(tl.sum(q, axis=0))", False),
        (WEIGHTS, "tl.log(tl.sum(q))", False),
        (WEIGHTS, "tl.dot(q, x) / tl.sum(q, 0)", False),
    ],
)
def test_tiny_value_may_be_flushed_only_beside_a_larger_one(demand, site, stored, keeps_small):
    assert demand(site, f"tl.store(O + c, {stored})").keeps_small == keeps_small


@pytest.mark.parametrize(
    ("site", "stored", "out", "keeps_exact"),
    [
        ("q = tl.exp2(x)", "q + 1.0", "float32", True),
        ("q = tl.exp2(x)", "q", "bfloat16", False),
        (QUOTIENT, "tl.sum(q, 0) * s", "float32", False),
        (QUOTIENT, "tl.exp2(q)", "float32", True),
        (QUOTIENT, "tl.sqrt(1.0 - q)", "bfloat16", True),
        (WEIGHTS, "tl.dot(q, x)", "float32", False),
    ],
)
def test_exact_value_is_kept_where_it_would_show(demand, site, stored, out, keeps_exact):
    assert demand(site, f"tl.store(O + c, {stored})", out=out).keeps_exact == keeps_exact


@pytest.mark.parametrize(
    ("divisor", "may_be_subnormal"),
    [
        ("tl.sum(x, 0)", True),
        ("tl.sum(tl.exp(x), 0)", True),
        ("tl.sum(x, 0) + s", True),
        ("tl.sum(tl.exp(x - tl.max(x, 0)), 1)", True),
        ("tl.sum(tl.exp(x - tl.maximum(tl.max(x, 0), 0.0)), 0)", True),
        ("tl.sum(tl.exp(x - tl.maximum(tl.max(fetch(O), 0), tl.max(x, 0))), 0)", True),
        ("tl.sum(tl.exp(fetch(X) - tl.max(fetch(O), 0)), 0)", True),
        ("tl.sum(tl.exp(tl.trans(x) - tl.max(x, 0)), 0)", True),
        ("tl.sum(tl.exp(x.to(tl.bfloat16) - tl.max(x, 0)), 0)", True),
        ("tl.sum(tl.exp(x - tl.maximum(tl.max(x, 0), -float('inf'))), 0)", False),
        ("tl.sum(x, 0) + 1e-6", False),
        ("tl.sqrt(tl.sum(x * x, 0))", False),
        ("tl.sum(tl.exp(x - tl.max(x, 0)), 0)", False),
    ],
)
def test_divisor_that_cannot_be_subnormal_is_seen(demand, divisor, may_be_subnormal):
    found = demand(f"d = {divisor}", "q = x / d", STORE, at=2)
    assert (1 in found.subnormal_operands) == may_be_subnormal


LOWEST = "tl.full([1], float('-inf'), tl.float32)"


@pytest.mark.parametrize(
    ("peak", "total", "earlier", "holds_a_1"),
    [
        (LOWEST, "0.0", "d * decay", True),
        ("tl.zeros([1], tl.float32) - float('inf')", "1.0", "decay * d", True),
        ("0.0", "0.0", "d * decay", False),
        (LOWEST, "0.0", "0.0", False),
        (LOWEST, "0.0", "d * tl.exp(s - new)", False),
    ],
)
def test_running_total_holds_a_1_only_if_it_starts_with_one_and_keeps_it(
    demand, peak, total, earlier, holds_a_1
):
    lines = [
        f"m, d, acc = {peak}, {total}, tl.zeros([1], tl.float32)",
        "for i in range(n):",
        "    z = fetch(X + i)",
        "    new = tl.maximum(m, tl.max(z, 0))",
        "    w = tl.exp(z - new)",
        "    decay = tl.exp(m - new)",
        f"    d = {earlier} + tl.sum(w, 0)",
        "    acc = tl.dot(w, x, acc * decay)",
        "    m = new",
        "tl.store(O + c, acc / d)",
    ]
    assert (1 in demand(*lines, at=10).subnormal_operands) != holds_a_1
    assert demand(*lines, at=5).keeps_small != holds_a_1
