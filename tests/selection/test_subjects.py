"""One contract for the three kinds of subject: an op, a region and a user's kernel."""

import gc
import weakref

import pytest
import torch
import triton

from autoselect import AutoselectWarning, autoselect, configure, decisions, ops
from autoselect.core import modes
from autoselect.core.errors import PostponedError
from autoselect.runtime import dispatcher
from autoselect.selection import resolution, storage
from autoselect.selection.selector import select
from autoselect.selection.store.decision import Miss
from autoselect.tools.doctor.sample_kernel import add_gate
from tests.ascend.conftest import npu, only_device  # noqa: F401


def _kernel():
    kernel = autoselect(triton.jit(add_gate.fn))

    def call(x):
        totals = torch.zeros_like(x)
        kernel[(1,)](totals, x, len(x), BLOCK=1024)
        return totals

    return call


# Each makes a function of x that gives sigmoid(x).
SUBJECTS = {
    "op": lambda: ops.sigmoid,
    "region": lambda: autoselect(lambda x: torch.sigmoid(x * 0.5 * 2)),
    "kernel": _kernel,
}


@pytest.fixture(params=["op", "region", pytest.param("kernel", marks=pytest.mark.ascend_compiler)])
def kind(request, kernels_win):
    if request.param == "kernel":  # It needs a device, and this one runs the compiled program.
        request.getfixturevalue("only_device")
    with configure(budget_s=1e-3):
        yield request.param


@pytest.fixture
def served(kind, own_gates):
    """Calls the subject, checks its result, and says whether it was newly given a kernel."""
    function = SUBJECTS[kind]()

    def call(x=None):
        x = torch.linspace(-100, 100, 999) if x is None else x
        before, untouched, state = modes.kernels_chosen, x.clone(), torch.get_rng_state()
        torch.testing.assert_close(function(x), torch.sigmoid(x))
        assert torch.equal(x, untouched) and torch.equal(state, torch.get_rng_state())
        return modes.kernels_chosen > before

    return call


def test_first_call_tunes_and_a_later_process_does_not(kind, served, monkeypatch):
    assert served()
    [decision] = decisions()
    assert decision.kind == kind and not decision.keeps_incumbent
    assert decision.candidates[0].name == decision.incumbent
    assert any("exp_ratio" in c.name and c.status == "rejected" for c in decision.candidates)
    monkeypatch.setattr(resolution, "select", None)
    monkeypatch.setattr(resolution, "_in_memory", {})
    dispatcher.forget_all_plans()
    assert served() and decisions() == [decision]


def test_tuning_keeps_none_of_the_callers_tensors(kind, served, request):
    x = torch.randn(999)
    assert served(x)
    if kind == "kernel":  # The stand-in keeps a log of its launches.
        request.getfixturevalue("only_device").api.events.clear()
    held = weakref.ref(x)
    del x
    gc.collect()
    assert held() is None


def test_off_and_frozen_run_the_incumbent_and_frozen_records_the_miss(kind, served):
    for mode in ("off", "frozen"):
        with configure(mode=mode):
            assert not served()
    assert [miss.kind for miss in storage.with_cache(lambda cache: cache.all(Miss))] == [kind]
    assert decisions() == []


def raising(error):
    def fail(*arguments):
        raise error

    return fail


def test_fault_of_ours_runs_the_incumbent_with_one_warning(served, monkeypatch):
    monkeypatch.setattr(resolution, "select", raising(KeyError("a fault")))
    with pytest.warns(AutoselectWarning, match="runs unchanged, because of KeyError") as caught:
        assert not served() and not served()
    assert sum(warning.category is AutoselectWarning for warning in caught) == 1


def test_tuning_that_was_put_off_waits_and_is_then_tried_again(served, monkeypatch):
    monkeypatch.setattr(resolution, "select", raising(PostponedError("the device is busy")))
    with pytest.warns(AutoselectWarning, match="is put off"):
        assert not served()
    monkeypatch.setattr(resolution, "select", select)
    assert not served()
    for holder in list(dispatcher.plan_holders):
        monkeypatch.setattr(holder, "_retry_at", 0.0, raising=False)
    assert served()
