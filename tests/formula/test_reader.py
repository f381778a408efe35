import math
import re
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
import triton.language as tl
from hypothesis import given, settings
from hypothesis import strategies as st

from autoselect.backends import backend_for
from autoselect.backends.cpu.reductions import ACCUMULATIONS
from autoselect.backends.layout import analyse
from autoselect.backends.triton_source import REDUCED_AT_ONCE, REDUCED_IN_PASSES
from autoselect.core.errors import UnsupportedError
from autoselect.formula import primitives, text, tree
from autoselect.formula.evaluation import evaluate
from autoselect.formula.fingerprint import callable_digest, jit_digest
from autoselect.formula.program import Input, Program
from autoselect.formula.reader import read

HEADER = "import triton\nimport triton.language as tl\nfrom triton.language import exp as e\n"
X, Y = (tree.argument(position, "float32") for position in range(2))


def load(source):
    path = Path(tempfile.mkdtemp(), "variant.py")
    path.write_text(HEADER + source)
    names = {"__name__": "variant"}
    exec(compile(path.read_text(), str(path), "exec"), names)
    return names["f"]


def variant(*body, above=""):
    return load(f"{above}\n@triton.jit\ndef f(x, y):\n" + "".join(f"    {line}\n" for line in body))


class NumpyLanguage:
    """What each function means, for Python's own eval."""

    where, abs, floor, maximum, minimum = np.where, np.abs, np.floor, np.fmax, np.fmin


def _grown(inner):
    pair = st.tuples(inner, inner)
    return st.one_of(
        st.tuples(inner, st.sampled_from("+-*"), inner).map("({0[0]} {0[1]} {0[2]})".format),
        st.tuples(inner, st.sampled_from(["2", "0.5", "-4"])).map(
            "({0[1]} - {0[0]} / {0[1]})".format
        ),
        st.tuples(st.sampled_from(["tl.abs", "tl.floor", "-"]), inner).map("{0[0]}({0[1]})".format),
        pair.map("tl.maximum({0[0]}, {0[1]})".format),
        pair.map("tl.minimum(1.5, {0[0]} - {0[1]})".format),
        pair.map("tl.where(({0[0]} < 1) | ~(y >= x), {0[1]}, 3)".format),
    )


EXPRESSIONS = st.recursive(st.sampled_from(["x", "y"]), _grown, max_leaves=6)


@settings(max_examples=30)
@given(EXPRESSIONS)
def test_tree_its_text_and_its_c_all_mean_what_python_means(expression):
    # Small multiples of a half, so that every result is exact in any order and with any fusing.
    x, y = (torch.cartesian_prod(*[torch.arange(-4, 5) / 2] * 2).T).contiguous()
    expected = torch.tensor(
        eval(expression, {"tl": NumpyLanguage, "x": x.numpy(), "y": y.numpy()})
    ).float()
    formula = read(variant(f"return {expression}"), [X, Y])
    assert torch.equal(evaluate(formula, [x, y]), expected)

    lines, result = text.statements(formula, "xy")
    assert read(variant(*lines, f"return {result}"), [X, Y]) is formula

    [kernel] = backend_for(x.device).compile([Program(formula, (Input("float32"),) * 2)])
    out = torch.empty_like(x)
    kernel.bind(analyse([x, y]), {"threads": 1})(out, x, y)
    assert torch.equal(out, expected)


def test_helpers_aliases_constants_loops_and_branches_are_followed():
    above = (
        "SCALE = tl.constexpr(2.0)\n"
        "@triton.jit\ndef both(v, k: tl.constexpr = 3):\n    return v * k, e(v)\n"
    )
    body = ["a, b = both(x)", "for i in tl.static_range(2):", "    a += i", "if SCALE > 1:"]
    formula = read(
        variant(*body, "    a = a * SCALE", "return a - tl.math.log(b).abs()", above=above), [X, Y]
    )
    assert text.one_line(formula, "xy") == "(x * 3 + 0 + 1) * 2.0 - tl.abs(tl.log(tl.exp(x)))"


def test_dtypes_follow_tritons_promotion():
    half = [tree.argument(0, "float16"), tree.argument(1, "bfloat16")]
    dtypes = [
        read(variant(f"return {e}"), half).dtype for e in ("x * 2.0", "x / 2", "y + y", "x + y")
    ]
    assert dtypes == ["float16", "float32", "bfloat16", "float16"]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (["return tl.cumsum(x)"], "it calls triton.language.cumsum"),
        (["if x > 0:", "    return x", "return y"], "control flow depends on a value"),
        (["while True:", "    x += 1"], "it uses `while True:`"),
        (["return x.to(tl.float64)"], "a dtype other than"),
        (["return f(x, y)"], "nest more than 16 deep"),
        (["for i in range(10**9):", "    x += 1", "return x"], "more than 20000 steps"),
        (["return x * 9**9**9"], "neither a value nor a number"),
        (["return 1.0"], "does not depend on its arguments"),
    ],
)
def test_what_cannot_be_read_is_refused_with_the_cause(body, cause):
    with pytest.raises(UnsupportedError, match=cause):
        read(variant(*body), [X, Y])


def test_digest_follows_helpers_and_constants_but_not_comments_or_position():
    def digest(constant=1.0, helper="v + K", comment=""):
        above = f"{comment}\nK = tl.constexpr({constant})\n"
        above += f"@triton.jit\ndef g(v):\n    return {helper}\n"
        return jit_digest(variant(f"return g(x) {comment}", above=above))

    assert digest() == digest(comment="# moved")
    assert len({digest(), digest(constant=2.0), digest(helper="v - K")}) == 3


def test_digest_of_a_reference_follows_its_closure():
    def scaled(k):
        return lambda x: x * k

    assert callable_digest(scaled(2)) == callable_digest(scaled(2)) != callable_digest(scaled(3))


@pytest.mark.parametrize("name", sorted({*primitives.FUNCTIONS, *primitives.LIBRARY}))
def test_c_functions_are_within_four_ulp_over_the_whole_range(name):
    x = torch.arange(-(2**31), 2**31, 16_381).to(torch.int32).view(torch.float32)
    x = torch.cat([x, torch.tensor([0.0, -0.0, math.inf, -math.inf])])
    formula = (
        tree.apply(name, X)
        if name in primitives.FUNCTIONS
        else tree.apply("library", X, value=name)
    )
    [kernel] = backend_for(x.device).compile([Program(formula, (Input("float32"),))])
    out = torch.empty_like(x)
    kernel.bind(analyse([x]), {"threads": 1})(out, x)
    expected = getattr(torch, name.removesuffix("_rn"))(x.double()).float()
    atol = 2**-126 if name == "sigmoid" else 2**-149  # It is 1 / (1 + e^-x), as in Triton.
    torch.testing.assert_close(out, expected, rtol=4 * 2**-23, atol=atol, equal_nan=True)


@pytest.mark.parametrize(
    "name",
    [n for n, p in primitives.PRIMITIVES.items() if not (p.expansion or p.ptx or n == "library")],
)
def test_every_primitive_has_a_form_in_triton_in_torch_and_in_c(name):
    primitive = primitives.PRIMITIVES[name]
    dtype = primitive.takes[0]
    given = [torch.arange(1.0, 7).roll(k).view(1, 6) for k in range(primitive.arity)]
    operands = [tree.convert(x, dtype) for x in tree.arguments(["float32"] * primitive.arity)]
    if name == "where":
        operands[0] = tree.apply("gt", operands[0], 3.0)
    step = tree.node(name, "int32", operands) if "cast" in name else tree.apply(name, *operands)
    formula = tree.convert(step, "float32")
    for called in re.findall(r"tl\.(\w+)", text.one_line(formula, "xyz")):
        assert hasattr(tl, called)
    program = Program(formula, (Input("float32"),) * primitive.arity)
    [kernel], out = backend_for(torch.device("cpu")).compile([program]), torch.empty(1, 6)
    kernel.bind(analyse(given, program.reduces), {"threads": 1})(out, *given)
    torch.testing.assert_close(out, evaluate(formula, given).expand(1, 6))


def test_every_printer_has_the_same_reductions():
    assert REDUCED_AT_ONCE.keys() == REDUCED_IN_PASSES.keys() == ACCUMULATIONS.keys()


def test_node_of_an_undeclared_kind_cannot_be_made():
    with pytest.raises(KeyError, match="cbrt"):
        tree.node("cbrt", "float32", [X])
