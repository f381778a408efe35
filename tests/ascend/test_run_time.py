"""What the NPU backend must do at run time, against a stand-in for the device."""

import ast
import os
import re
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
import torch
import triton

from autoselect import AutoselectWarning, autoselect, configure, decisions, ops
from autoselect.backends import npu as npu_module
from autoselect.backends import stopwatch, triton_backend
from autoselect.backends.contract import ContractError
from autoselect.backends.protocol import default_settings
from autoselect.region.region import region_of
from autoselect.runtime import guards, tensor_calls
from autoselect.selection.race import TimedCandidate, wall_clock
from autoselect.tools.cli.report import filtered
from autoselect.tools.doctor import selftest
from autoselect.tools.doctor.sample_kernel import add_gate
from tests.candidates import build
from tests.catalogue import subject_for
from tests.stand_ins.ascend import npu_backend
from tests.stand_ins.timeline import EAGER_LAUNCH
from tests.store.samples import decision as made_up

pytestmark = pytest.mark.ascend_compiler


def bound(backend, elements, **changes):
    x = torch.empty(elements)
    subject = subject_for("exp", backend, [x])
    [built] = build(subject, ["builtin"])
    launch = built.launch(subject.layout, default_settings(subject.launch_space) | changes)
    return lambda operand=x: launch(x, operand)


@pytest.mark.parametrize("cores", [40, 48])
@pytest.mark.parametrize(("elements", "tiles"), [(1, 1), (4097, 2), (2**29, 2**17)])
def test_grid_is_at_least_one_and_at_most_the_vector_cores(monkeypatch, cores, elements, tiles):
    backend = npu_backend(monkeypatch, vector_cores=cores, computes=False)
    bound(backend, elements)()
    assert backend.api.events[-1].grid == (min(tiles, cores), 1, 1)


def test_unaligned_operand_goes_through_tritons_own_launch_silently(npu, capsys):
    bound(npu, 5000, multibuffer=0)(torch.empty(5001)[1:])
    assert npu.api.events[-1].grid == (2, 1, 1)
    assert capsys.readouterr().out == ""  # It prints a warning for num_warps and num_stages.


def test_task_queue_is_drained_on_both_sides_of_a_timed_batch(npu):
    wall_clock(TimedCandidate("exp", bound(npu, 5000), npu.synchronise), 3)
    kinds = [event if event == "synchronise" else "launch" for event in npu.api.events]
    assert kinds == ["launch", "synchronise", "launch", "launch", "launch", "synchronise"]


def test_launch_runs_on_the_tensors_device_while_another_is_current(monkeypatch):
    backend = npu_backend(monkeypatch, index=1)
    bound(backend, 5000)()
    assert (backend.api.events[-1].device, backend.api.current) == (1, 0)


def test_cold_call_during_capture_runs_torch_and_touches_nothing(npu, monkeypatch):
    monkeypatch.setattr(tensor_calls, "backend_for", lambda device: npu)
    x = torch.randn(5000)
    with npu.api.graph(npu.api.NPUGraph()):
        assert torch.equal(ops.exp(x), x.exp())
    assert (npu.api.events, decisions()) == ([], [])


def test_private_storage_format_never_reaches_a_kernel(npu, monkeypatch):
    monkeypatch.setattr(tensor_calls, "backend_for", lambda device: npu)
    x = torch.randn(5000)
    x.npu_format = 29
    assert torch.equal(ops.exp(x), x.exp())
    assert (npu.api.events, decisions()) == ([], [])


def test_plain_five_dimensional_format_reaches_a_kernel(npu):
    x = torch.empty(2, 3, 4, 5, 6)
    x.npu_format = 30
    assert npu.can_read(x)


def test_key_holds_the_release_of_triton_ascend_not_its_stale_version_string(npu, monkeypatch):
    monkeypatch.setattr(metadata, "version", {"triton-ascend": "3.2.1"}.get)
    monkeypatch.setattr(triton_backend, "triton_release", triton_backend.triton_release.__wrapped__)
    assert (triton.__version__, npu.toolchain()["triton"]) == ("3.2.0", "3.2.1")


@pytest.mark.parametrize("check", [*selftest.EVERYWHERE, *selftest.ON_A_DEVICE])
def test_self_test_passes_with_the_compiled_programs_doing_the_work(
    only_device, kernels_win, check
):
    selftest.checks_for(only_device)[check](only_device)
    assert only_device.api.launches


def test_launch_bound_op_goes_to_torch_eagerly_and_to_the_kernel_in_a_graph(
    only_device, monkeypatch
):
    api, x = only_device.api, torch.randn(130, 70).T

    def torchs(x):
        api.timeline.kernel(EAGER_LAUNCH, 6e-6)
        return torch.abs(x)

    monkeypatch.setattr(region_of(ops.abs._definition, torch.float32).code, "run", torchs)
    api.kernel_seconds = lambda hivm: 3e-6 if "@vabs" in hivm else 5e-6
    with configure(budget_s=1e-3):
        ops.abs(x)
        launches = api.launches
        assert torch.equal(ops.abs(x), x.abs()) and api.launches == launches
        with api.graph(graph := api.NPUGraph()):
            result = ops.abs(x)
    graph.replay()
    [decision] = decisions()
    assert (decision.launch_bound, decision.captured_winner) == (True, "builtin")
    assert api.launches == launches + 1 and torch.equal(result, x.abs())


def add_gates(kernel):
    gates, totals = torch.randn(5000), torch.zeros(5000)
    for _ in range(2):
        kernel[(5,)](totals, gates, 5000, BLOCK=1024)
    torch.testing.assert_close(totals, 2 * gates.sigmoid())


def test_users_kernel_follows_device_time_since_both_forms_pay_one_launch(only_device):
    api = only_device.api
    api.kernel_seconds = lambda hivm: 3e-6 if "_selected" in hivm else 5e-6
    add_gates(autoselect(triton.jit(add_gate.fn)))
    [decision] = decisions()
    assert decision.winner != "original" and not decision.launch_bound
    assert decision.speedup == pytest.approx(5 / 3, rel=0.01)


def test_self_test_fails_where_a_graph_holds_torchs_op(only_device, kernels_win, monkeypatch):
    monkeypatch.setattr(guards, "only_if_captured", lambda run, incumbent, backend: incumbent)
    with pytest.raises(ContractError, match="holds torch's op"):
        selftest.is_captured_into_a_graph(only_device)


def test_nearly_full_device_puts_tuning_off_before_anything_is_built(only_device):
    only_device.api.mem_get_info = lambda index: (200 * 2**20, 2**36)
    with pytest.warns(AutoselectWarning, match="not enough free memory"):
        ops.exp2(torch.randn(64))
    assert only_device.api.launches == 0


def test_filter_for_gelu_finds_the_tanh_form_that_ascend_computes(npu):
    on_npu = made_up(subject="gelu_tanh", toolchain=npu.toolchain())
    assert filtered([on_npu, made_up(subject="gelu_tanh")], ["gelu"], None, None) == [on_npu]


def test_rewritten_kernel_keeps_the_users_compiler_flags(only_device, kernels_win):
    for flags in ({"multibuffer": False}, None):
        kernel = autoselect(triton.jit(add_gate.fn, options=flags))
        add_gates(kernel)
        [rewritten] = (plan.run for plan in kernel._dispatcher.plans.values())
        assert rewritten is not kernel.fn and rewritten.bishengir_option == flags
    assert len(decisions()) == 2


def test_cann_version_and_saturation_mode_are_in_the_key(npu):
    def key():
        return subject_for("exp", npu, [torch.empty(64)]).key.id

    keys = {key(), key()}
    npu.api.utils.get_cann_version = lambda module: "8.5.1"
    keys.add(key())
    npu.api.utils.is_support_inf_nan = lambda: False
    assert len(keys | {key()}) == 3


def defined_names(wheel, module):
    names = set()
    for node in ast.walk(ast.parse(wheel.read(module))):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.ImportFrom):
            names.update(alias.asname or alias.name for alias in node.names)
            if node.names[0].name == "*" and node.level == 1:
                names |= defined_names(wheel, f"{Path(module).parent}/{node.module}.py")
    return names


def test_every_torch_npu_name_that_we_call_is_in_the_real_wheel():
    if "TORCH_NPU_WHEEL" not in os.environ:
        pytest.skip("TORCH_NPU_WHEEL is not set; `make test-ascend` downloads the wheel")
    modules = (npu_module, triton_backend, stopwatch, selftest)
    ours = "".join(Path(module.__file__).read_text() for module in modules)
    on_npu = set(re.findall(r"\b_?api\.(\w+)\(", ours)) - {"CUDAGraph"}
    on_npu |= {"is_available", "device_count", "get_rng_state", "set_rng_state"}
    in_utils = set(re.findall(r"npu\.utils\.(\w+)\(", ours))
    operators = set(re.findall(r"_torch_npu\.(\w+)\(", ours))
    assert {"synchronize", "is_current_stream_capturing", "Event", "NPUGraph"} < on_npu
    assert (in_utils, operators) == ({"get_cann_version", "is_support_inf_nan"}, {"get_npu_format"})
    with zipfile.ZipFile(os.environ["TORCH_NPU_WHEEL"]) as wheel:
        assert on_npu <= defined_names(wheel, "torch_npu/npu/__init__.py")
        assert in_utils <= defined_names(wheel, "torch_npu/npu/utils.py")
        # The operator is registered from C++, and this module wraps it under its public name.
        wrappers = wheel.read("torch_npu/npu/_format.py").decode()
        assert all(f"torch_npu.{name} = " in wrappers for name in operators)
