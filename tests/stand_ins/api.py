"""A stand-in for torch.cuda and torch.npu, for machines that have neither device."""

from contextlib import contextmanager
from types import SimpleNamespace


class DeviceApi:
    def __init__(self, name):
        self.name, self.current, self.capturing, self.events = name, 0, False, []

    def current_device(self):
        return self.current

    @contextmanager
    def device(self, device):
        previous, self.current = self.current, getattr(device, "index", device)
        try:
            yield
        finally:
            self.current = previous

    def synchronize(self, device):
        assert not self.capturing, "a synchronisation during capture is an error on a device"
        self.events.append("synchronise")

    def is_current_stream_capturing(self):
        return self.capturing

    def get_device_name(self, index):
        return self.name

    def get_device_properties(self, index):
        return SimpleNamespace(multi_processor_count=4)

    def mem_get_info(self, index):
        return 2**35, 2**36

    def memory_reserved(self, device):
        return 0

    memory_allocated = memory_reserved

    def launcher(self, source, metadata):
        """In the place of the driver's compiled launcher. It records, and computes nothing."""

        def launch(x, y, z, stream, function, packed, described, enter, leave, *arguments):
            launched = SimpleNamespace(grid=(x, y, z), device=self.current, arguments=arguments)
            self.events.append(launched)

        return launch
