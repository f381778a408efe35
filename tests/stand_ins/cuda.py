"""Triton's real compiler and launch path for an H100, with only the GPU stood in for."""

from types import SimpleNamespace
from unittest import mock

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from autoselect.backends.cuda import CudaBackend
from tests.stand_ins.api import DeviceApi


def cuda_backend(monkeypatch, device="cuda:0"):
    api = DeviceApi("stand-in for an H100")
    stand_in = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        get_current_device=api.current_device,
        get_current_stream=lambda device: 0,
        launcher_cls=api.launcher,
        utils=SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": 232448},
            # No module handle, so that nothing is unloaded once this driver is gone.
            load_binary=lambda *_: (None, 1, 0, 0, 1024),
        ),
    )
    monkeypatch.setattr(driver, "_active", stand_in)
    with mock.patch.object(torch, "cuda", api):
        return CudaBackend(torch.device(device))
