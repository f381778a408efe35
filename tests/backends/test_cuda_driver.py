"""What Triton and the CUDA driver do around a kernel: unloading, the current device, fusion."""

import gc

import pytest
import torch
import triton
import triton.language as tl

from autoselect import autoselect, backends, configure, decisions, ops
from autoselect.backends.protocol import default_settings
from autoselect.backends.targets import a3
from autoselect.kernel import selected
from autoselect.kernel.devices import Accelerator
from autoselect.precision.sites import SiteRule
from autoselect.precision.verdict import Verdict
from autoselect.region.subject import RegionSubject
from autoselect.region.tensor_subject import TensorSubject
from autoselect.runtime import tensor_calls
from autoselect.selection import fit
from tests.candidates import build
from tests.catalogue import subject_for
from tests.store.samples import decision as made_up

pytestmark = pytest.mark.skipif(a3.is_installed(), reason="triton-ascend has no NVIDIA compiler")

SETTINGS = {"block": [1024], "warps": [4], "programs_per_core": [0]}


@pytest.fixture
def cuda(monkeypatch):
    from tests.stand_ins.cuda import cuda_backend

    return cuda_backend(monkeypatch, "cpu:0")


@pytest.fixture
def modules(cuda):
    from tests.stand_ins.cuda import real_module_handles

    with real_module_handles(cuda.api) as found:
        yield found


@pytest.fixture
def tuned_on_cuda(cuda, monkeypatch, kernels_win):
    """Nothing can compute a GPU's results here, so every candidate is taken to be right."""
    monkeypatch.setattr(tensor_calls, "backend_for", lambda device: cuda)
    monkeypatch.setattr(cuda, "launch_space", lambda _: SETTINGS)
    for check in ("gate", "confirm"):
        monkeypatch.setattr(TensorSubject, check, lambda *_: Verdict(0.0))
    monkeypatch.setattr(RegionSubject, "gate_for_caller", lambda *_: Verdict(0.0))


def test_second_device_of_a_model_shares_the_decision_and_runs_its_own_kernel(
    cuda, tuned_on_cuda, monkeypatch
):
    ops.abs(torch.ones(4096))
    with monkeypatch.context() as patch:
        patch.setattr(torch, "cuda", cuda.api)
        second = type(cuda)(torch.device("cpu:1"))
    monkeypatch.setattr(second, "launch_space", lambda _: SETTINGS)
    monkeypatch.setattr(tensor_calls, "backend_for", lambda device: second)
    ops.abs(torch.ones(4000))
    assert cuda.api.events[-1].device == 1 and len(decisions()) == 1


@pytest.mark.parametrize("start", [0, 1], ids=["aligned", "unaligned"])
def test_captured_graph_outlives_the_plan_of_its_kernel(cuda, modules, tuned_on_cuda, start):
    x, graph = torch.ones(4097)[start:][:4096], cuda.api.NPUGraph()
    ops.abs(x), ops.abs(x)
    with cuda.api.graph(graph):
        ops.abs(x)
    assert len(graph.recorded) == 1
    loaded = set(modules.loaded)
    with configure(budget_s=1):
        gc.collect()
        graph.replay()
        launches = cuda.api.launches
        ops.abs(x)
    assert cuda.api.launches > launches
    assert modules.loaded == loaded, "the new plan should use the kernel that is loaded"


def test_losers_are_not_unloaded_during_a_capture(cuda, modules, tuned_on_cuda):
    gc.disable()
    try:
        ops.tanh(torch.ones(4096))
        assert len(modules.loaded) > 1
        with cuda.api.graph(cuda.api.NPUGraph()):
            gc.collect()
    finally:
        gc.enable()
    assert modules.unloaded_in_a_capture == []


@triton.jit
def gate(x):
    lanes = x + tl.arange(0, 64)
    tl.store(lanes, tl.exp2(tl.load(lanes)))


def test_captured_graph_outlives_the_plan_of_a_users_kernel(
    cuda, modules, kernels_win, monkeypatch
):
    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "1")
    monkeypatch.setattr(selected, "target_for", lambda *_: Accelerator(cuda))
    monkeypatch.setattr(SiteRule, "judge", lambda *_: Verdict(0.0))
    kernel, x, graph = autoselect(triton.jit(gate.fn)), torch.ones(64), cuda.api.NPUGraph()
    kernel[(1,)](x)
    assert decisions()[0].winner != "original"
    loaded = set(modules.loaded)
    with cuda.api.graph(graph):
        kernel[(1,)](x)
        gc.collect()
    assert (len(graph.recorded), modules.unloaded_in_a_capture) == (1, [])
    with configure(budget_s=1):
        gc.collect()
        graph.replay()
        kernel[(1,)](x)
    assert modules.loaded <= loaded, "the new plan should use the kernel that is loaded"
    del kernel
    gc.collect()
    graph.replay()


def test_device_without_an_index_is_the_one_that_is_current_now(cuda, monkeypatch, request):
    monkeypatch.setattr(torch, "cuda", cuda.api)
    request.addfinalizer(backends._lasting_backend.cache_clear)
    first = backends.backend_for(torch.device("cuda"))
    with cuda.api.device(1):
        second = backends.backend_for(torch.device("cuda"))
    assert (first.device.index, second.device.index) == (0, 1)
    assert second is backends.backend_for(torch.device("cuda:1"))


@triton.jit
def add(x):
    tl.store(x, tl.load(x) + tl.load(x + 1))


@triton.jit
def plus(x):
    tl.store(x, tl.load(x) + tl.load(x + 1))


@triton.jit
def sub(x):
    tl.store(x, tl.load(x) - tl.load(x + 1))


def test_kernel_named_like_an_instruction_is_known_by_its_program(cuda, monkeypatch):
    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "1")
    codes = [cuda.machine_code(k.warmup(torch.float32, grid=(1,))) for k in (add, plus, sub)]
    assert codes[0] == codes[1] != codes[2]


def key_and_code(monkeypatch):
    from tests.stand_ins.cuda import cuda_backend

    subject = subject_for("tanh", cuda_backend(monkeypatch, "cpu:0"), [torch.empty(64)])
    [built] = build(subject, ["rational"])
    return subject.key, subject.machine_code(built, default_settings(subject.launch_space))


def test_tritons_default_for_fusion_does_not_change_a_generated_kernel(monkeypatch):
    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "1")
    fused = key_and_code(monkeypatch)
    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "0")
    assert key_and_code(monkeypatch) == fused


def test_forbidding_fusion_changes_the_key_if_it_changes_the_kernel(monkeypatch, cuda):
    key, code = key_and_code(monkeypatch)
    with monkeypatch.context() as forbidding:
        forbidding.setenv("TRITON_FORCE_DISABLE_FP_FUSION", "1")
        other_key, other_code = key_and_code(forbidding)
    assert (key.id == other_key.id) == (code == other_code)
    theirs = made_up(device=key.device, toolchain=other_key.toolchain)
    told = "tuned with fp_fusion forbidden, and here it is unset"
    assert fit.machine_difference(theirs, {key.device: cuda}) == (
        None if code == other_code else told
    )
