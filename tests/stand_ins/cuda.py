"""Triton's real compiler and launch path for an H100, with only the GPU stood in for."""

import itertools
import weakref
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel
from triton.runtime import driver

from autoselect.backends.cuda import CudaBackend
from tests.stand_ins.api import DeviceApi

# Registers, spills, and in later Tritons the most threads.
_KERNEL_FACTS = (0, 0) if triton.__version__.startswith("3.3.") else (0, 0, 1024)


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
            load_binary=lambda *_: (None, 1, *_KERNEL_FACTS),
        ),
    )
    # In later Tritons `active` is a property.
    monkeypatch.setattr(driver, "active" if "active" in vars(driver) else "_active", stand_in)
    with mock.patch.object(torch, "cuda", api):
        return CudaBackend(torch.device(device))


@contextmanager
def real_module_handles(api):
    """Triton then unloads what it collects. That is an error in a capture, as is a later replay."""
    modules = SimpleNamespace(loaded=set(), unloaded_in_a_capture=[])
    handles, kernels, load = itertools.count(1), weakref.WeakSet(), CompiledKernel._init_handles

    def load_binary(*_):
        modules.loaded.add(handle := next(handles))
        return handle, handle, *_KERNEL_FACTS

    def unload_module(handle):
        modules.loaded.discard(handle)
        if api.capturing:
            modules.unloaded_in_a_capture.append(handle)

    def execute(function, grid, arguments):
        assert function in modules.loaded, "a kernel ran after it was unloaded"

    def load_and_note(kernel):
        kernels.add(kernel)
        load(kernel)

    utils = {"load_binary": load_binary, "unload_module": unload_module}
    with (
        mock.patch.multiple(driver.active.utils, create=True, **utils),
        mock.patch.object(api, "execute", execute),
        mock.patch.object(CompiledKernel, "_init_handles", load_and_note),
    ):
        try:
            yield modules
        finally:
            for kernel in kernels:  # They outlive this driver.
                kernel.module = None
