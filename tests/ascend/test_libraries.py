"""triton-ascend's own libentry and libtuner, and compiled packages, on the stand-in device."""

import importlib
import sqlite3
import sys

import pytest
import torch
import triton
import triton.language as tl

from autoselect import AutoselectWarning, autoselect, configure, decisions, explain
from tests.libraries import KERNELS, submodule, write_package

pytestmark = pytest.mark.ascend_compiler


@pytest.fixture
def lib(only_device, monkeypatch, tmp_path):
    """The module is imported anew, so its classes are made after earlier uses of autoselect."""
    api = only_device.api
    api.device_count, api.is_initialized = lambda: 1, lambda: False
    monkeypatch.setattr(torch, "npu", api, raising=False)
    monkeypatch.delitem(sys.modules, "triton.runtime.libentry", raising=False)
    module = importlib.import_module("triton.runtime.libentry")
    monkeypatch.setattr(module, "config_cache_dir", lambda: tmp_path)
    return module


@pytest.fixture
def kernels(tmp_path, monkeypatch):
    return submodule(write_package(tmp_path, monkeypatch, kernels=KERNELS), "kernels")


@pytest.fixture
def ran(only_device, kernels_win):
    """Launches a kernel, checks its result, and says whether the device ran a rewritten one."""
    api, programs = only_device.api, []
    api.kernel_seconds = lambda hivm: programs.append(hivm) or 3e-6

    def launch(kernel, elements=64, **constants):
        x = torch.rand(elements)
        expected = x.exp2() / 2
        kernel[lambda meta: (elements // meta["N"],)](x, **constants)
        torch.testing.assert_close(x, expected)
        return "rewritten" if "_selected" in programs[-1] else "original"

    launch.programs = programs
    return launch


def cached_names(entry):
    return {compiled.name.split()[0] for compiled, _ in entry.kernel_cache[0].values()}


@pytest.mark.parametrize("order", ["above", "below", "package"])
def test_libentry_follows_size_and_settings_and_its_cache_holds_only_the_original(
    lib, kernels, ran, order
):
    entry = lib.libentry()(autoselect(kernels.power) if order == "below" else kernels.power)
    with configure(mode="off"):
        assert ran(entry, N=64) == "original"
    kernel = autoselect(entry) if order == "above" else entry
    if order == "package":
        autoselect(kernels)

    with explain() as seen:
        assert [ran(kernel, N=64) for _ in range(3)] == ["rewritten"] * 3
    assert [(each.subject, each.calls) for each in seen.regions] == [("power", 3)]
    with configure(mode="off"):
        assert ran(kernel, N=64) == "original"
    with configure(mode="frozen"):
        assert (ran(kernel, N=64), ran(kernel, 1024, N=64)) == ("rewritten", "original")
    assert len(decisions()) == 1 and cached_names(entry) == {"power"}
    if order == "above":
        assert ran(entry, N=64) == "original"


def test_warm_launch_under_libentry_still_skips_the_wrappers_inside_it(lib, kernels, ran):
    asked = []
    heuristics = triton.heuristics({"N": lambda given: asked.append(True) or 64})
    kernel = autoselect(lib.libentry()(heuristics(kernels.power)))
    ran(kernel)
    asked.clear()
    assert (ran(kernel), asked) == ("rewritten", [])


def test_original_that_ran_during_a_capture_is_not_kept(lib, kernels, ran, only_device):
    kernel, api = autoselect(lib.libentry()(kernels.power)), only_device.api
    with api.graph(api.NPUGraph()):
        kernel[(1,)](torch.rand(64), N=64)
    assert ran(kernel, N=64) == "rewritten"


@pytest.mark.filterwarnings("ignore:warmup, rep")
@pytest.mark.parametrize("order", ["above", "below"])
def test_libtuner_times_only_the_original_even_once_there_is_a_winner(lib, kernels, ran, order):
    timed = []

    def bench(call, quantiles):
        call()
        timed.append(ran.programs[-1])
        return [1.0] * len(quantiles)

    jit = autoselect(kernels.power) if order == "below" else kernels.power
    tuner = lib.libtuner([triton.Config({"N": n}) for n in (64, 32)], [], restore_value=["x"])(jit)
    tuner.do_bench = bench
    entry = lib.libentry()(tuner)
    kernel = autoselect(entry) if order == "above" else entry
    assert ran(kernel) == "rewritten"
    kernel.fn.cache.clear()
    assert ran(kernel.fn) == "rewritten"
    assert len(timed) == 4 and not any("_selected" in program for program in timed)
    assert len(decisions()) == 1


def test_libentry_with_an_unknown_kind_of_cache_runs_unchanged_and_says_why(lib, kernels, ran):
    entry = lib.libentry()(autoselect(kernels.power))
    entry.kernel_cache = list(entry.kernel_cache)
    with pytest.warns(AutoselectWarning, match="its libentry") as told, explain() as seen:
        assert [ran(entry, N=64), ran(entry, N=64)] == ["original"] * 2
    [skipped] = seen.skipped
    assert len(told) == 1 and skipped.calls == 2 and "its libentry" in skipped.reason


def test_launched_kernel_of_a_package_still_compiles_as_a_helper(kernels, ran):
    assert ran(autoselect(kernels).power, N=64) == "rewritten"
    x = torch.zeros(64)
    with configure(mode="off"):
        kernels.twice[(1,)](x, N=64)
    torch.testing.assert_close(x, torch.full((64,), 2**0.5 / 2))


def in_window(out, start, period, N: tl.constexpr):
    places = tl.program_id(0) * N + tl.arange(0, N)
    tl.store(out + places, (start + places) % period)


@pytest.mark.parametrize("first", [0, 2**26])
def test_libentry_launches_the_original_beyond_a_rewrites_limits(lib, ran, first):
    entry = lib.libentry()(triton.heuristics({"N": lambda given: 64})(triton.jit(in_window)))
    kernel = autoselect(entry)

    def launch(start):
        out = torch.zeros(128, dtype=torch.int32)
        kernel[lambda meta: (128 // meta["N"],)](out, start, 224)
        assert torch.equal(out, (start + torch.arange(128, dtype=torch.int32)) % 224)
        return "_selected" in ran.programs[-1]

    assert launch(first) == (first == 0)
    starts = (16, 2**25 - 816, 32, 2**24 - 1024, 2**24)
    assert [launch(start) for start in starts] == [not first and s < 2**24 for s in starts]


@pytest.mark.filterwarnings("ignore:warmup, rep")
def test_libtuner_saves_what_it_has_found_under_selection(lib, kernels, ran):
    def tuner():
        configs = [triton.Config({"N": n}) for n in (64, 32)]
        made = lib.libtuner(configs, [], restore_value=["x"])(kernels.power)
        made.do_bench = lambda call, quantiles: [1.0] * len(quantiles)
        return made

    original, stored = tuner(), []
    assert ran(autoselect(original)) == "rewritten"
    original.store()  # Its finalizer calls this, on the object that the library made.
    with sqlite3.connect(original.cache_path) as database:
        stored += database.execute("SELECT config FROM power")
    assert len(stored) == 1 and "N: 64" in stored[0][0]


@pytest.mark.parametrize("selected", ["kernel", "package"])
def test_what_warmup_returns_is_the_winner(kernels, ran, selected):
    """sgl-kernel-npu's add_rmsnorm_bias.py keeps it, and launches it with no constexprs."""
    kernel = autoselect(kernels.power) if selected == "kernel" else autoselect(kernels).power
    x = torch.rand(64)
    before = x.clone()
    with explain() as seen:
        kept = kernel.warmup(x, 64, grid=(1,))
    assert torch.equal(x, before) and [each.subject for each in seen.regions] == ["power.warmup"]
    kept._init_handles()
    kept[(1, 1, 1)](x)
    torch.testing.assert_close(x, before.exp2() / 2)
    assert "_selected" in ran.programs[-1]


@triton.jit
def wrapped_around(x, n, N: tl.constexpr):
    lanes = tl.arange(0, N).to(tl.int64)
    tl.store(x + lanes, ((lanes + n) % 48).to(tl.float32))


def test_warmup_gives_the_original_where_the_winner_needs_a_check_or_has_no_tensor(ran):
    kernel = autoselect(wrapped_around)
    with explain() as seen:
        names = [kernel.warmup(x, 5, 64, grid=(1,)).name for x in (torch.rand(64), torch.float32)]
    assert not decisions()[0].keeps_incumbent and not any("_selected" in name for name in names)
    [first, second] = [each.reason for each in seen.skipped]
    assert "needs a check at each launch" in first and second == "it is given no tensor"


def test_autotuners_warmup_searches_none_of_its_configs(kernels, ran):
    configs = [triton.Config({"N": n}) for n in (64, 32)]
    tuned = triton.runtime.Autotuner(
        kernels.power, ["x", "N"], configs, [], None, None, do_bench=len
    )
    assert len(autoselect(tuned).warmup(torch.rand(64), grid=(1,))) == 2 and decisions() == []


def test_libentry_inside_a_decorated_function_is_selected_and_not_traced(lib, kernels, ran):
    kernel = autoselect(lib.libentry()(kernels.power))

    @autoselect
    def launching(x):
        kernel[(1,)](x, N=64)
        return x

    with explain() as seen:
        torch.testing.assert_close(launching(torch.ones(64)), torch.ones(64))
    assert "_selected" in ran.programs[-1]
    assert [(each.subject, each.calls) for each in seen.regions] == [("power", 1)]
