"""A stand-in for torch.cuda and torch.npu, for machines that have neither device."""

import threading
from contextlib import contextmanager
from types import SimpleNamespace

from tests.stand_ins.timeline import TRITON_LAUNCH, Event, Timeline


class Graph:
    def __init__(self):
        self.recorded = []

    def replay(self):
        for compute in self.recorded:
            compute()


class DeviceApi:
    NPUGraph = Graph

    def __init__(self, name):
        self.name, self.capturing, self.events = name, None, []
        self._threads = threading.local()
        self.timeline, self.launches = Timeline(), 0

    @property
    def current(self):
        return getattr(self._threads, "device", 0)

    def current_device(self):
        return self.current

    def set_device(self, device):
        self._threads.device = getattr(device, "index", device)

    @contextmanager
    def device(self, device):
        previous = self.current
        self.set_device(device)
        try:
            yield
        finally:
            self.set_device(previous)

    def synchronize(self, device):
        assert not self.capturing, "a synchronisation during capture is an error on a device"
        self.events.append("synchronise")
        self.timeline.synchronise()

    def current_stream(self, device):
        return self.timeline

    def Event(self, enable_timing):
        return Event(self.timeline)

    @contextmanager
    def graph(self, graph):
        self.capturing = graph
        try:
            yield
        finally:
            self.capturing = None

    def is_current_stream_capturing(self):
        return self.capturing is not None

    def get_device_name(self, index):
        return self.name

    def get_device_properties(self, index):
        return SimpleNamespace(multi_processor_count=4)

    def mem_get_info(self, index):
        return 2**35, 2**36

    def memory_reserved(self, device):
        return 0

    memory_allocated = memory_reserved

    def launch(self, compute, device_s):
        """A graph only records it."""
        self.launches += 1
        if self.capturing:
            self.capturing.recorded.append(compute)
        else:
            self.timeline.kernel(TRITON_LAUNCH, device_s)
            compute()

    def execute(self, function, grid, arguments):
        """Nothing here can run a GPU's code."""

    def kernel_seconds(self, function):
        return 3e-6

    def launcher(self, source, metadata):
        """In the place of the driver's compiled launcher."""

        def launch(x, y, z, stream, function, packed, described, enter, leave, *arguments):
            launched = SimpleNamespace(grid=(x, y, z), device=self.current, arguments=arguments)
            self.events.append(launched)
            named = zip(source.signature, arguments, strict=False)
            passed = [value for name, value in named if name not in source.constants]
            seconds = self.kernel_seconds(function)
            self.launch(lambda: self.execute(function, (x, y, z), passed), seconds)

        return launch
