"""Kernels whose chains are rewritten compute what they did, whatever lies between the steps."""

import torch
import triton
import triton.language as tl
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from autoselect import autoselect, configure, decisions
from autoselect.backends.triton_source import define
from autoselect.invention.forms import as_pick
from autoselect.invention.identities import folded
from autoselect.kernel import devices, live, replacement
from autoselect.kernel.chains import find_chains
from autoselect.kernel.rewrites import Substitution
from autoselect.runtime.dispatcher import forget_all_plans
from autoselect.selection import resolution
from autoselect.selection.store import bundle

NAMES = st.sampled_from("abd")
VALUES = st.recursive(
    NAMES | st.just("tl.load(X + c)"),
    lambda inner: st.one_of(
        st.builds("({} {} {})".format, inner, st.sampled_from("*+"), inner | st.just("s")),
        st.builds("tl.sigmoid({})".format, inner),
        st.builds("tl.maximum({}, 0.25)".format, inner),
        st.builds("({} / 3.0)".format, inner),
    ),
    max_leaves=3,
)
SIMPLE = st.builds("{} {} {}".format, NAMES, st.sampled_from(["=", "=", "*="]), VALUES)
SIMPLE |= st.builds("tl.store(X + c, tl.sigmoid({}))".format, NAMES)
HEADERS = st.sampled_from(["if K == 1:", "if K == 2:", "if K:", "if s > 0:", "for i in range(2):"])


def block(header, body, other):
    lines = [header, *(f"    {line}" for line in body)]
    return lines + ["else:", f"    {other}"] * bool(other and header.startswith("if"))


BLOCKS = st.builds(block, HEADERS, st.lists(SIMPLE, min_size=1, max_size=3), st.none() | SIMPLE)
BODIES = st.lists(SIMPLE.map(lambda line: [line]) | BLOCKS, min_size=2, max_size=6)


def jit(*lines):
    lines = ["c = tl.arange(0, 16)", *lines]
    source = "def k(X, O, s, K: tl.constexpr):\n" + "".join(f"    {line}\n" for line in lines)
    return triton.jit(define(source, "k", {"tl": tl, "triton": triton, "__name__": __name__}))


def run(kernel, s=0.7, kind=0, dtype=torch.float32):
    x, out = torch.linspace(0.1, 1, 16), torch.zeros(16, dtype=dtype)
    kernel[(1,)](x, out, s, kind)
    return x, out


@given(BODIES, NAMES)
def test_rewriting_every_chain_at_once_changes_no_result(body, stored):
    lines = [line for statement in body for line in statement]
    start = "a, b, d = tl.load(X + c), tl.load(X + c) * 0.5, tl.load(X + 15 - c)"
    kernel = jit(start, *lines, f"tl.store(O + c, tl.sigmoid({stored}))")
    functions, picks = live.read_kernel(kernel), {}
    for chain in find_chains(functions):
        if not any(map(chain.excludes, picks)):
            form = as_pick(folded(chain.written), "derived").form
            picks[chain] = Substitution("same", (), None, form=form)
    rewritten = live.build(functions, replacement.rewrite(functions, picks, None))
    for kind, s in ((0, 0.7), (1, -0.3), (2, 0.7)):
        assert_close(run(rewritten, s, kind), run(kernel, s, kind))


SCALED = ["t = tl.load(X + c) - 0.1", "t *= s", "tl.store(O + c, tl.exp2(t * 3.0))"]


def test_form_for_an_ordinary_scalar_is_not_launched_with_another(favour, monkeypatch):
    monkeypatch.setattr(devices.Interpreter, "untimed", None)
    favour("derived")
    kernel = jit(*SCALED)
    selected = autoselect(kernel)
    for s in (0.7, 3e38, -2.5):  # With the second, s * 3 is inf, and 0 times that is NaN.
        assert_close(run(selected, s, dtype=torch.half), run(kernel, s, dtype=torch.half))
    ordinary, extreme = decisions()
    assert "+    tl.device_assert((tl.abs(s) >= 2**-24)" in ordinary.patch
    assert "-    t *= s" in ordinary.patch and "(s *" not in (extreme.patch or "")
    assert ordinary.outcome(ordinary.winner).origin == "derived"


def test_kernels_stored_form_is_launched_from_a_bundle(favour, monkeypatch, tmp_path):
    monkeypatch.setattr(devices.Interpreter, "untimed", None)
    favour("derived")
    selected = autoselect(jit(*SCALED))
    first = run(selected, dtype=torch.half)
    (tmp_path / "b.json").write_text(bundle.to_text(decisions()))
    for name in ("_in_memory", "_used"):
        monkeypatch.setattr(resolution, name, {})
    forget_all_plans()
    with configure(mode="frozen", cache_dir=tmp_path / "new", bundles=tmp_path / "b.json"):
        assert_close(run(selected, dtype=torch.half), first, rtol=0, atol=0)
    assert decisions()[0].recipe.invented
