import pytest
import torch


@pytest.fixture
def npu(monkeypatch):
    from tests.stand_ins.ascend import npu_backend

    return npu_backend(monkeypatch)


@pytest.fixture
def only_device(npu, monkeypatch):
    """Every call on CPU tensors goes to the stand-in."""
    from autoselect.kernel import devices, selected
    from autoselect.runtime import tensor_calls
    from autoselect.tools.warming import runner

    torch.compiler.reset()
    for module in (tensor_calls, runner):
        monkeypatch.setattr(module, "backend_for", lambda device: npu)
    monkeypatch.setattr(selected, "target_for", lambda jit, tensors: devices.Accelerator(npu))
    return npu
