"""What a later process finds, and what makes it a miss."""

import shutil
from dataclasses import replace

import pytest
import torch

from autoselect import configure, decisions, ops
from autoselect.selection.store.cache import DiskCache
from autoselect.selection.store.decision import Decision
from tests.processes import python

USERS_OP = """
    import triton, triton.language as tl
    ONE = tl.constexpr({constant})

    @triton.jit
    def denominator(x):
        return {helper}

    softsign = Op("softsign", torch.nn.functional.softsign)

    @softsign.variant
    @triton.jit
    def by_division(x):
        return x / denominator(x)

    scripted.install()
    softsign(torch.randn(100))
    print(decisions()[0].tuned_at)
"""


def test_second_process_neither_times_nor_compiles(tmp_path, favour):
    favour("rational")
    ops.tanh(torch.randn(5000))
    code = """
        from autoselect.backends.native.toolchain import Toolchain
        Toolchain.build = lambda *_: sys.exit("compiled")
        scripted.forbid_timing()
        x = torch.randn(70, 70)
        torch.testing.assert_close(ops.tanh(x), x.tanh())
        print(decisions()[0].winner, decisions()[0].tuned_at)
    """
    assert python(tmp_path, code).stdout.split() == ["rational", decisions()[0].tuned_at]


def test_editing_a_helper_or_a_constant_is_a_miss_and_nothing_else_is(tmp_path):
    def tuned_at(constant="1.0", helper="ONE + tl.abs(x)"):
        return python(tmp_path, USERS_OP.format(constant=constant, helper=helper)).stdout

    first = tuned_at()
    assert tuned_at(constant="1.00") == first
    assert len({first, tuned_at(constant="1.0000001"), tuned_at(helper="tl.abs(x) + ONE")}) == 3


def test_tolerance_dtype_size_and_thread_count_each_make_a_key(kernels_win):
    x, threads = torch.randn(100), torch.get_num_threads()
    ops.abs(x), ops.abs(x.half()), ops.abs(x[:50])
    with configure(tolerance="loose"):
        ops.abs(x)
    torch.set_num_threads(threads + 1)
    try:
        ops.abs(x)
    finally:
        torch.set_num_threads(threads)
    assert len(decisions()) == 5


@pytest.mark.parametrize(
    "change",
    [{"code": "0" * 32}, {"winner": "__import__('os').abort()"}, {"settings": {"threads": 10**9}}],
    ids=["other code", "unknown winner", "unbounded setting"],
)
def test_stored_decision_that_is_not_what_we_would_build_is_a_miss(change, cache_dir, kernels_win):
    x = torch.randn(100)
    ops.exp(x)
    [good] = decisions()
    copied = DiskCache(shutil.copytree(cache_dir, cache_dir.with_name("copy")))
    copied.put({good.id: replace(good, **change)})
    with configure(cache_dir=copied.folder):
        torch.testing.assert_close(ops.exp(x), x.exp())
    [retuned] = copied.all(Decision)
    assert (retuned.winner, retuned.code) == (good.winner, good.code)
    assert retuned.tuned_at > good.tuned_at


@pytest.mark.parametrize(
    ("setup", "message"),
    [
        ("os.environ['CC'] = 'no-such-compiler'", "CC names 'no-such-compiler'"),
        ("os.environ['CC'] = 'cc -include /no/such.h'", "cannot build kernels"),
        ("sys.modules['triton'] = None", "pip install triton"),
    ],
    ids=["no compiler", "broken compiler", "no triton"],
)
def test_missing_toolchain_gives_one_warning_and_torchs_answer(setup, message, tmp_path, cache_dir):
    code = f"""
        {setup}
        x = torch.randn(100)
        assert torch.equal(ops.tanh(x), x.tanh()) and torch.equal(ops.exp(x.half()), x.half().exp())
    """
    stderr = python(tmp_path, code).stderr
    assert stderr.count("AutoselectWarning: ") == 1
    assert message in stderr
    assert DiskCache(cache_dir).all(Decision) == []
