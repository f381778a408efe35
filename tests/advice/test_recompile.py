"""A constexpr is reported only if it varies with the batch and the compiler does not need it."""

from pathlib import Path

import pytest

from autoselect.tools.advice import recompile
from autoselect.tools.advice.files import Files
from autoselect.tools.advice.findings import Request
from autoselect.tools.advice.launches import Launch
from autoselect.tools.advice.stated import Type
from tests.advice.kernels import IMPORTS, report

SOURCE = """@triton.jit
def k(
    X,
    N: tl.constexpr,{comment}
    B: tl.constexpr = 64,
):
    c = tl.arange(0, B)
    {line}
    tl.store(X + c, 0.0, mask=c < N)
@triton.jit
def lanes(n):
    return tl.arange(0, n)
@triton.jit
def below(c, n):
    return c < n
def run(x, y, weight, size: int):
    {code}
    k[(8,)](x, n)
"""


def findings(code="n = x.shape[0]", line="pass", comment="", recorded=()):
    Path("k.py").write_text(IMPORTS + SOURCE.format(code=code, line=line, comment=comment))
    kernel = Files().functions(Path("k.py"))[0]
    launches = {(kernel.document.path, "k"): list(recorded)}
    request = Request("float32", "default", {}, False, False, recorded=launches)
    return list(recompile.findings(kernel, request))


def test_finding_names_the_launch_and_shows_the_plain_parameter():
    [finding] = findings()
    assert (finding.line, finding.sketch, finding.size) == (6, "N,", 1)
    assert "`n = x.shape[0]` at k.py:20" in finding.message and not finding.is_minor
    assert not finding.fails_check
    [record] = report("k.py")["findings"]
    assert (record["kind"], record["patch"]) == ("recompile", None)
    assert findings(comment="  # autoselect: keep")[0].is_minor


@pytest.mark.parametrize(
    ("code", "follows"),
    [
        ("n = x.numel()", True),
        ("n = len(x) - 1", True),
        ("rows, heads, width = x.shape; n = rows * heads", True),
        ("n = triton.cdiv(x.reshape(-1, x.shape[-1]).size(0), 16)", True),
        ("num_tokens = y.shape[0]; n = num_tokens", True),
        ("B, T, H = y.shape; n = T", True),
        ("B, T, H = x.shape; n = B * T", True),
        ("B, T, H = x.shape; n = B", False),
        ("n = y.shape[0]", False),
        ("n = x.shape[-1]", False),
        ("n = x.shape[1]", False),
        ("n = weight.numel()", False),
        ("x = weight.view(-1, 8); n = x.shape[0]", False),
        ("num_experts = x.shape[0]; n = num_experts", False),
        ("n = x.numel() // x.shape[0]", False),
        ("n = x.numel() // size", False),
        ("per_batch = x.shape[1] * x.shape[2]; n = per_batch", False),
        ("n = triton.next_power_of_2(x.shape[0])", False),
        ("n = min(x.shape[0], 4)", False),
        ("n = x.shape[0] > 1", False),
        ("n = x.shape[0]; assert n == 1", False),
    ],
)
def test_only_a_size_that_follows_the_batch_is_reported(code, follows):
    assert bool(findings(code)) == follows


@pytest.mark.parametrize(
    ("line", "is_reported"),
    [
        ("for i in range(tl.cdiv(N, B)): pass", True),
        ("m = below(c, N)", True),
        ("p = tl.make_block_ptr(X, (N,), (1,), (0,), (B,), (0,))", True),
        ("p = tl.make_block_ptr(X, (B,), (1,), (0,), (N,), (0,))", False),
        ("for i in tl.static_range(N): pass", False),
        ("a = N * 2; b = a + B; z = tl.zeros([b], tl.float32)", False),
        ("M: tl.constexpr = N // 2", False),
        ("r = lanes(N)", False),
        ("scale = N**-0.5", False),
        ("if N > 1: pass", False),
        ("tl.static_assert(N % 2 == 0)", False),
    ],
)
def test_constexpr_that_the_compiler_may_need_is_left_alone(line, is_reported):
    assert bool(findings(line=line)) == is_reported


def test_three_recorded_values_count_only_between_launches_that_are_otherwise_alike():
    def recorded(*cases):
        made = [Launch({"X": Type(x), "N": n, "B": b}, (8,), 1) for x, n, b in cases]
        return findings("n = size", recorded=made)

    [finding] = recorded(*(("*fp16", n, 64) for n in (7, 3, 5, 3)))
    assert finding.size == 3 and "(3, 5, 7)" in finding.message
    assert not recorded(("*fp16", 3, 64), ("*fp16", 5, 64), ("*fp32", 7, 64))
    assert not recorded(("*fp16", 3, 64), ("*fp16", 5, 64), ("*fp16", 7, 128))
