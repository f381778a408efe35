"""What the NPU backend must do at run time, against a stand-in for the device."""

import ast
import os
import re
import zipfile
from pathlib import Path

import pytest
import torch

from autoselect import decisions, ops
from autoselect.backends import npu as npu_module
from autoselect.backends import triton_backend
from autoselect.backends.protocol import default_settings
from autoselect.pointwise import dispatch
from autoselect.selection.race import Entrant, wall_clock
from tests.catalogue import subject_for
from tests.stand_ins.ascend import npu_backend

pytestmark = pytest.mark.ascend_compiler


def bound(backend, elements, **changes):
    x = torch.empty(elements)
    subject = subject_for("exp", backend, [x])
    [built] = subject.build(["builtin"])
    launch = built.launch(subject.layout, default_settings(subject.launch_space) | changes)
    return lambda operand=x: launch(x, operand)


@pytest.mark.parametrize("cores", [40, 48])
@pytest.mark.parametrize(("elements", "tiles"), [(1, 1), (4097, 2), (2**29, 2**17)])
def test_grid_is_at_least_one_and_at_most_the_vector_cores(monkeypatch, cores, elements, tiles):
    backend = npu_backend(monkeypatch, vector_cores=cores)
    bound(backend, elements)()
    assert backend.api.events[-1].grid == (min(tiles, cores), 1, 1)


def test_unaligned_operand_goes_through_tritons_own_launch_silently(npu, capsys):
    bound(npu, 5000, multibuffer=0)(torch.empty(5001)[1:])
    assert npu.api.events[-1].grid == (2, 1, 1)
    assert capsys.readouterr().out == ""  # It prints a warning for num_warps and num_stages.


def test_task_queue_is_drained_on_both_sides_of_a_timed_batch(npu):
    wall_clock(Entrant("exp", bound(npu, 5000), npu.synchronise), 3)
    kinds = [event if event == "synchronise" else "launch" for event in npu.api.events]
    assert kinds == ["launch", "synchronise", "launch", "launch", "launch", "synchronise"]


def test_launch_runs_on_the_tensors_device_while_another_is_current(monkeypatch):
    backend = npu_backend(monkeypatch, index=1)
    bound(backend, 5000)()
    assert (backend.api.events[-1].device, backend.api.current) == (1, 0)


def test_cold_call_during_capture_runs_torch_and_touches_nothing(npu, monkeypatch):
    monkeypatch.setattr(dispatch, "backend_for", lambda device: npu)
    npu.api.capturing = True
    x = torch.randn(5000)
    assert torch.equal(ops.exp(x), x.exp())
    assert (npu.api.events, decisions()) == ([], [])


def test_private_storage_format_never_reaches_a_kernel(npu, monkeypatch):
    monkeypatch.setattr(dispatch, "backend_for", lambda device: npu)
    x = torch.randn(5000)
    x.npu_format = 29
    assert torch.equal(ops.exp(x), x.exp())
    assert (npu.api.events, decisions()) == ([], [])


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
    ours = "".join(Path(module.__file__).read_text() for module in (npu_module, triton_backend))
    on_npu = set(re.findall(r"\bapi\.(\w+)\(", ours))
    on_npu |= {"is_available", "device_count", "get_rng_state", "set_rng_state"}
    in_utils = set(re.findall(r"npu\.utils\.(\w+)\(", ours))
    operators = set(re.findall(r"_torch_npu\.(\w+)\(", ours))
    assert {"synchronize", "is_current_stream_capturing"} < on_npu
    assert (in_utils, operators) == ({"get_cann_version", "is_support_inf_nan"}, {"get_npu_format"})
    with zipfile.ZipFile(os.environ["TORCH_NPU_WHEEL"]) as wheel:
        assert on_npu <= defined_names(wheel, "torch_npu/npu/__init__.py")
        assert in_utils <= defined_names(wheel, "torch_npu/npu/utils.py")
        # The operator is registered from C++, and this module wraps it under its public name.
        wrappers = wheel.read("torch_npu/npu/_format.py").decode()
        assert all(f"torch_npu.{name} = " in wrappers for name in operators)
