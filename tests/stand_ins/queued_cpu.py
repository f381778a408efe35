"""The CPU's kernels, with a device's costs: a launch, a task queue, and torch_npu's allocation."""

import torch

from autoselect.backends.cpu.backend import CpuBackend, CpuKernel
from autoselect.backends.stopwatch import EventStopwatch
from autoselect.runtime import tensor_calls
from tests.stand_ins import habits
from tests.stand_ins.api import DeviceApi

# Not the device that is current at first.
INDEX = 3


class QueuedCpu(CpuBackend):
    launch_is_certain = has_lookup = False

    def __init__(self):
        super().__init__()
        self.api = DeviceApi("stand-in for a device")
        self.stopwatch = EventStopwatch(self.api, torch.device("cpu", INDEX))
        self.as_current = lambda: self.api.device(INDEX)
        self.is_capturing = self.api.is_current_stream_capturing

    def launch_space(self, layout):
        return {"threads": [1]}

    def synchronise(self):
        self.api.synchronize(self.device)


def queued_cpu(monkeypatch, kernel_seconds=lambda program, settings: 3e-6):
    backend, bind = QueuedCpu(), CpuKernel.bind

    def queued(kernel, layout, settings):
        launch, seconds = bind(kernel, layout, settings), kernel_seconds(kernel._program, settings)
        return lambda *arguments: backend.api.launch(lambda: launch(*arguments), seconds)

    monkeypatch.setattr(CpuKernel, "bind", queued)
    monkeypatch.setattr(tensor_calls, "backend_for", lambda device: backend)
    backend.api.timeline.install(monkeypatch)
    habits.allocate_row_major(monkeypatch)
    return backend
