"""Devices that run formulas, behind the protocol in `protocol.py`."""

import functools
import importlib.util
import pkgutil

import torch

from autoselect.backends.protocol import Backend
from autoselect.core.errors import ToolchainError

# Each backend's class by torch's name for its device, the most wanted first.
_ACCELERATORS = {
    "npu": "autoselect.backends.npu:NpuBackend",
    "cuda": "autoselect.backends.cuda:CudaBackend",
}
ACCELERATOR_TYPES = tuple(_ACCELERATORS)
DEVICE_TYPES = (*ACCELERATOR_TYPES, "cpu")


def require_triton() -> None:
    if importlib.util.find_spec("triton") is None:
        raise ToolchainError(
            "Triton is not installed. Run `pip install triton` for a CPU or an NVIDIA GPU, "
            "or `pip install triton-ascend pybind11` on an Ascend host"
        )


def backend_for(device: torch.device) -> Backend:
    """A device with no index is the one that is current now, as in torch."""
    if device.index is None and device.type in _ACCELERATORS:
        device = torch.device(device.type, getattr(torch, device.type).current_device())
    return _lasting_backend(device)


@functools.cache
def _lasting_backend(device: torch.device) -> Backend:
    require_triton()
    if device.type in _ACCELERATORS:
        backend: Backend = pkgutil.resolve_name(_ACCELERATORS[device.type])(device)
        return backend
    from autoselect.backends.cpu.backend import CpuBackend

    return CpuBackend()


def is_present(device_type: str) -> bool:
    if device_type == "npu" and not hasattr(torch, "npu") and importlib.util.find_spec("torch_npu"):
        try:
            importlib.import_module("torch_npu")
        except (ImportError, RuntimeError, OSError):
            return False  # `autoselect doctor` explains why.
    return hasattr(torch, device_type) and bool(getattr(torch, device_type).is_available())


def best_device() -> torch.device:
    return torch.device(next(kind for kind in DEVICE_TYPES if is_present(kind)))
