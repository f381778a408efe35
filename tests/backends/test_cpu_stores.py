"""How CPU kernels write: rounding to bfloat16, streaming, and mapping large outputs."""

import itertools
import math
import mmap

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from autoselect.backends import backend_for, host
from autoselect.backends.cpu import compiler
from autoselect.backends.cpu.backend import CpuBackend
from autoselect.backends.layout import analyse
from autoselect.core.dtypes import dtype_name
from autoselect.formula import tree
from autoselect.formula.program import Input, Program
from autoselect.formula.tree import apply
from autoselect.precision import probes
from tests.candidates import build
from tests.catalogue import DTYPES, subject_for


@pytest.fixture(autouse=True)
def small_cache(monkeypatch):
    """So that outputs of a few megabytes are streamed."""
    monkeypatch.setattr(host, "largest_cache_bytes", lambda: 2**22)


def run(formula, operands, out=None, backend=None, **settings):
    dtypes = [dtype_name(x.dtype) for x in operands]
    widened = [tree.convert(tree.argument(k, d), "float32") for k, d in enumerate(dtypes)]
    root = tree.convert(formula(*widened), dtypes[0])
    layout = analyse(operands, Program(root, ()).reduces)
    program = Program(root, tuple(map(Input, dtypes, layout.accesses)))
    [kernel] = (backend or backend_for(torch.device("cpu"))).compile([program])
    out = layout.empty(operands[0].dtype, "cpu") if out is None else out
    kernel.bind(layout, {"threads": 1, **settings})(out, *operands)
    return out


def assert_equal(got, expected):
    assert_close(got, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        (lambda x, y: apply("mul", x, y), torch.mul),
        (lambda x, y: apply("maximum_nan", apply("neg", x), y), lambda x, y: torch.maximum(-x, y)),
        (lambda x, y: apply("maximum_nan", x, 0.3), lambda x, y: x.clamp(min=0.3)),
        (
            lambda x, y: apply("where", apply("lt", x, y), 0, y),
            lambda x, y: y.masked_fill(x < y, 0),
        ),
    ],
    ids=["product", "maximum", "inexact constant", "where"],
)
@pytest.mark.parametrize("other", DTYPES, ids=str)
def test_bfloat16_results_are_rounded_as_torch_rounds(formula, expected, other):
    x = probes.every_half("bfloat16")
    bits = torch.randint(-(2**31), 2**31, x.shape, generator=torch.Generator().manual_seed(0))
    y = bits.int().view(torch.float32)
    y[::97] = torch.tensor(-1, dtype=torch.int32).view(torch.float32)  # A NaN that would carry.
    y = y.to(other)
    assert_equal(run(formula, [x, y]), expected(x.float(), y.float()).bfloat16())


def test_float16_abs_clears_the_sign_bit_and_no_other():
    x = probes.every_half("float16")
    bits = run(lambda v: apply("abs", v), [x]).view(torch.int16)
    assert torch.equal(bits, x.view(torch.int16) & 0x7FFF)


def test_rsqrt_is_exact_at_powers_of_four_and_ignores_its_neighbours():
    def rsqrt(x):
        return run(lambda v: apply("rsqrt", v), [x])

    powers = torch.arange(-70, 64.0)
    assert_equal(rsqrt((4 ** powers.double()).float()), 2**-powers)
    x = torch.linspace(1, 4, 4096)
    among_zeros = torch.stack([x, torch.zeros(4096)], 1).flatten()
    assert_equal(rsqrt(among_zeros), torch.stack([rsqrt(x), x * math.inf], 1).flatten())


def test_exp2_is_exact_at_whole_numbers_and_on_both_sides_of_zero():
    x = torch.cat([torch.arange(-160, 140.0), torch.tensor([-1e-17, 1e-17, -math.inf, math.inf])])
    assert_equal(run(lambda v: apply("exp2", v), [x]), (2 ** x.double()).float())


def fresh(count, dtype, offset):
    """Untouched pages, between guard values."""
    pages = mmap.mmap(-1, (count + offset + 1) * dtype.itemsize, mmap.MAP_PRIVATE)
    whole = torch.frombuffer(pages, dtype=dtype)
    whole[:offset], whole[-1] = -7, -7
    return whole, whole[offset:-1]


@given(
    st.sampled_from(DTYPES),
    st.sampled_from([(1, 2**21 + 77), (3, 700_001), (2100, 1000), (40_000, 33), (1, 5)]),
    st.sampled_from([1, 16, 70_000]),
    st.fixed_dictionaries({"threads": st.integers(1, 3), "streaming": st.integers(0, 1)}),
    st.booleans(),
)
def test_fresh_output_is_written_whole_and_no_further(dtype, shape, offset, settings, reduces):
    def formula(x):
        return apply("sub", x, tree.node("mean", "float32", [apply("mul", x, 0)]) if reduces else 0)

    x = (torch.arange(shape[0] * (shape[1] + 1)) % 251).to(dtype).view(shape[0], -1)[:, 1:]
    whole, out = fresh(x.numel(), dtype, offset)
    assert torch.equal(run(formula, [x], out.view(shape), huge_pages=1, **settings), x)
    assert (whole[:offset] == -7).all() and whole[-1] == -7


@pytest.mark.parametrize(("offset", "streaming"), list(itertools.product([1, 32], [0, 1])))
def test_lookup_table_with_streaming_at_any_alignment(offset, streaming):
    x = probes.every_half("float16").repeat(33)[:-3]
    subject = subject_for("abs", backend_for(x.device), [x])
    [built] = build(subject, ["lookup_table"])
    whole, out = fresh(len(x), x.dtype, offset)
    built.launch(subject.layout, {"threads": 2, "huge_pages": 1, "streaming": streaming})(out, x)
    assert_equal(out, x.abs())
    assert whole[offset - 1] == whole[-1] == -7


@pytest.mark.parametrize(("count", "streams"), [(2**19 - 1, False), (2**19, True)])
def test_output_under_half_the_cache_is_never_streamed(count, streams):
    subject = subject_for("abs", backend_for(torch.device("cpu")), [torch.empty(count)])
    [built] = build(subject, ["builtin"])
    off, on = (built.launch(subject.layout, {"threads": 1, "streaming": s})._plan for s in (0, 1))
    assert (off != on) == streams


SCRIPTED_SYSTEM = """
static long ticks, pages_taken;
int scripted_clock(int clock, long *now) { now[0] = 0; now[1] = ticks; return 0; }
int scripted_madvise(void *begin, unsigned long size, int advice) {
    if (advice == POPULATE_WRITE && size == HUGE_PAGE)
        ticks += ++pages_taken > QUICK_PAGES ? 3000000 : 200000;
    return 0;
}
long huge_pages_taken(void) { return pages_taken; }
"""


@pytest.mark.parametrize(("quick_pages", "taken"), [(0, 1), (6, 9), (99, 16)])
def test_huge_pages_are_taken_only_while_they_pay(quick_pages, taken, monkeypatch):
    """Against a break-even of 1 ms, a quick page saves 0.8 ms and a slow one loses 2."""
    names = "#define clock_gettime scripted_clock\n#define madvise scripted_madvise\n"
    prelude = f"{names}#define QUICK_PAGES {quick_pages}\n{compiler.prelude()}{SCRIPTED_SYSTEM}"
    monkeypatch.setattr(compiler, "prelude", lambda: prelude)
    libraries, real = [], compiler.Compiler._keep
    monkeypatch.setattr(
        compiler.Compiler, "_keep", lambda *args: libraries.append(args[2]) or real(*args)
    )
    x, backend = torch.ones(2**23), CpuBackend()
    _, room = fresh(2**23 + 2**19, x.dtype, 0)
    out = room[-room.data_ptr() % 2**21 // 4 :][: len(x)]
    for _ in range(2):  # The second time its pages are mapped already, and none is asked for.
        assert (run(lambda v: apply("neg", v), [x], out, backend, huge_pages=1) == -1).all()
        assert sum(library.huge_pages_taken() for library in set(libraries)) == taken
