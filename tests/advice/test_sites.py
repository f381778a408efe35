import textwrap

import pytest

from autoselect.core.errors import InputError
from autoselect.kernel.sites import find_sites
from autoselect.tools.advice.files import Files

HEADER = """\
import triton
import triton.language as tl
from triton.language.extra.libdevice import rsqrt as inverse_root
raise SystemExit("this file must not be run")
LOG2E: tl.constexpr = 1.44269504
power = tl.math.exp2


@triton.jit
def wrapped(v):
    return tl.exp(v)


@triton.jit
def kernel(p, N: tl.constexpr):
    i = tl.arange(0, N)
    x, y = tl.load(p + i), tl.load(p + N + i)
"""
FIRST_LINE = HEADER.count("\n") + 1


def write(tmp_path, body):
    path = tmp_path / "kernel.py"
    path.write_text(HEADER + textwrap.indent(body, "    ") + "\n")
    return path


def sites(tmp_path, body):
    found = find_sites(Files().functions(write(tmp_path, body)))
    return [f"{s.op.name}.{s.variant}" for s in found if s.syntax.lineno >= FIRST_LINE]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (
            "z = power(x) + inverse_root(y) + x.abs()",
            ["exp2.builtin", "rsqrt.builtin", "abs.builtin"],
        ),
        ("z = LOG2E * tl.log(x)", ["log2.log_log2e"]),
        ("z = x / (wrapped(-x) + 1.0)", ["silu.quotient"]),
        ("s = tl.sigmoid(x)\nz = s * x", ["sigmoid.builtin", "silu.times_sigmoid"]),
        ("s = tl.sigmoid(x)\nx = x + 1\nz = s * x", ["sigmoid.builtin"]),
        ("s = tl.sigmoid(x)\nfor k in range(N):\n    z = s * x\n    x += z", ["sigmoid.builtin"]),
        ("s = tl.sigmoid(x)\nif N > 1:\n    s = y\nz = s * x", ["sigmoid.builtin"]),
        ("r = 1.0 / y\nz = x * r[:, None]", ["div.plain", "normalise.reciprocal"]),
        ("x /= y[:, None]", ["normalise.divide"]),
        ("z = x / y[None, :]", ["normalise.divide"]),
        ("z = x / tl.sum(x, 1, keep_dims=True)", ["normalise.divide"]),
        ("z = 0.5 * x * (1 + tl.erf(x / 1.4142135623730951))", ["gelu.error_function"]),
        ("z = tl.log(tl.exp(x) + 1)", ["log.builtin", "softplus.plain", "exp.builtin"]),
        ("z = tl.exp2(x * y)", ["exp2.builtin"]),
        ("for k in range(N):\n    x /= y", ["div.plain"]),
        ("for k in range(N):\n    y = x / y", ["div.plain"]),
        ("z = tl.where(0 < x, x, 0.0)", ["relu.where_positive"]),
        ("z = tl.exp(tl.sqrt(x))", ["exp.builtin", "sqrt.builtin"]),
        ("j = tl.where(i < 0, 0, i) + tl.minimum(i, N)", []),
        ("inverse_root = wrapped\npower = 3\nz = power * x", []),
        ("z = tl.exp2(x)  # autoselect: keep", []),
        ("s = tl.sigmoid(x)  # autoselect: keep\nz = x * s", []),
    ],
)
def test_sites_are_found_through_aliases_helpers_and_split_statements(tmp_path, body, expected):
    assert sites(tmp_path, body) == expected


@pytest.mark.parametrize(
    ("content", "cause"), [(b"def f(:\n", "line 1: not Python"), (b"\0\xff\xfe", "not Python")]
)
def test_file_that_is_not_python_is_refused(tmp_path, content, cause):
    (tmp_path / "bad.py").write_bytes(content)
    with pytest.raises(InputError, match=cause):
        Files().open(tmp_path / "bad.py")
