"""autoselect(package). In a race, a scripted clock stands in for a device."""

import functools

import pytest
import torch
from torch.testing import assert_close

from autoselect import autoselect, configure, decisions, explain
from autoselect.backends.targets import a3
from autoselect.kernel import devices
from tests.libraries import KERNELS, is_imported, submodule, write_package


@pytest.fixture
def library(tmp_path, monkeypatch, kernels_win):
    monkeypatch.setattr(devices.Interpreter, "untimed", None)
    return functools.partial(write_package, tmp_path, monkeypatch)


def accelerated(kernel, times=1, **constants):
    """Launches it in place, checks the result, and gives the calls that a winner served."""
    x = torch.rand(16)
    expected = x.clone()
    for _ in range(times):
        expected = expected.exp2() / 2
    with explain() as seen:
        kernel[(1,)](x, **constants)
    assert_close(x, expected)
    return {each.subject: each.calls for each in seen.regions}


def test_kernel_is_selected_whoever_holds_it_and_stays_callable_as_a_helper(library):
    package = library(kernels=KERNELS, sibling="from .kernels import power as renamed")
    held, sibling = submodule(package, "kernels").power, submodule(package, "sibling")
    assert accelerated(held, N=16) == {}
    assert autoselect(package) is package
    assert accelerated(held, N=16) == accelerated(sibling.renamed, N=16) == {"power": 1}
    assert accelerated(package.kernels.twice, times=2, N=16) == {"twice": 1}
    assert sorted(decision.subject for decision in decisions()) == ["power", "twice"]
    with configure(mode="off"):
        assert accelerated(held, N=16) == {}


NESTED = """
from .kernels import halved_power

class Layer:
    @staticmethod
    @triton.jit
    def in_class(x):
        tl.store(x + tl.arange(0, 16), halved_power(tl.load(x + tl.arange(0, 16))))

def make():
    @triton.jit
    def in_function(x):
        tl.store(x + tl.arange(0, 16), halved_power(tl.load(x + tl.arange(0, 16))))
    return in_function
"""


def test_kernels_imported_or_made_later_are_selected_and_nothing_is_imported_for_them(library):
    package = autoselect(library(kernels=KERNELS, nested=NESTED))
    assert not is_imported(package, "kernels")
    nested = submodule(package, "nested")
    assert accelerated(nested.Layer.in_class) == {"in_class": 1}
    assert accelerated(nested.make()) == {"in_function": 1}


def test_kernel_of_another_package_is_left_alone_even_where_the_names_begin_alike(library):
    package = library(kernels=KERNELS)
    other = library(name=f"{package.__name__}_extras", kernels=KERNELS)
    package.borrowed = submodule(other, "kernels").power
    assert accelerated(autoselect(package).borrowed, N=16) == {}
    assert decisions() == []


def test_tolerance_is_the_latest_given_for_the_nearest_package_or_the_kernel_itself(library):
    package = library(kernels=KERNELS)
    kernels = submodule(package, "kernels")

    def tolerance_of(kernel):
        known = len(decisions())
        accelerated(kernel, N=16)
        [decision] = decisions()[known:]
        return decision.tolerance

    autoselect(autoselect(package))
    assert tolerance_of(kernels.power) == "default"
    autoselect(kernels, tolerance="strict")
    autoselect(package)
    assert tolerance_of(kernels.power) == "strict"
    assert tolerance_of(autoselect(kernels.power, tolerance="loose")) == "loose"


WRAPPED = """
from .kernels import power

def bench(call, quantiles):
    call()
    return [1.0] * len(quantiles)

configs = [triton.Config({"HALF": 8}), triton.Config({"HALF": 4})]

@triton.autotune(configs, key=[], do_bench=bench, restore_value=["x"])
@triton.heuristics({"N": lambda given: 2 * given["HALF"]})
@triton.jit
def tuned(x, HALF: tl.constexpr, N: tl.constexpr):
    power(x, N)
"""


@pytest.mark.skipif(a3.is_installed(), reason="its interpreter cannot run triton.autotune")
def test_only_the_config_that_autotune_settles_on_is_searched(library):
    package = autoselect(library(kernels=KERNELS, wrapped=WRAPPED))
    assert accelerated(submodule(package, "wrapped").tuned) == {"tuned": 1}
    assert len(decisions()) == 1


@pytest.mark.skipif(a3.is_installed(), reason="its interpreter takes no unknown option")
def test_option_that_follows_the_grid_starts_no_new_search(library):
    """As `_inject_grid_num_tiles` gives it, in triton-ascend's autotuner."""

    class _InternalNPUOptionInt(int):
        pass

    kernel, x = autoselect(submodule(library(kernels=KERNELS), "kernels").power), torch.rand(128)
    for tiles in (5, 6, 7, 8):
        kernel[(tiles,)](x, N=16, grid_num_tiles=_InternalNPUOptionInt(tiles))
    assert len(decisions()) == 1
    kernel[(8,)](x, N=16, grid_num_tiles=8, num_warps=8)
    kernel[(8,)](x, N=16, grid_num_tiles=8, num_warps=2)
    assert len(decisions()) == 3
