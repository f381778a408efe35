"""A host and a device on one simulated clock. Nothing on it is a measurement."""

import random
from types import SimpleNamespace

import torch

from autoselect.backends.stopwatch import FLUSH_BYTES
from autoselect.selection import race

# Seconds of the host's time, as reported for Ascend in triton-ascend's issue 1675.
TRITON_LAUNCH, EAGER_LAUNCH = 24e-6, 12e-6
# torch_npu's task queue passes a launch to the device later, on a thread of its own.
QUEUE_DELAY = 15e-6
BYTES_PER_SECOND = 1.6e12


class Event:
    def __init__(self, timeline):
        self._timeline = timeline

    def record(self):
        self.at = self._timeline.submit(2e-6, 0.0)

    def query(self):
        """As in torch_npu's NPUEvent.cpp, it is also false while it waits in the task queue."""
        return self.at <= self._timeline.host

    def elapsed_time(self, end):
        assert end.query(), "an event is read before the device has reached it"
        return (end.at - self.at) * 1e3


class Timeline:
    def __init__(self):
        self.host = self.queue = self.device = 0.0
        self.cache_is_warm = False
        self.add_noise(0, 0.0)

    def add_noise(self, seed, spread):
        """Every cost varies by `spread`, and one in fifty is several times as long."""
        chance = random.Random(seed)

        def noisy(seconds):
            is_spike = spread and chance.random() < 0.02
            return seconds * chance.lognormvariate(0, spread) * (5 if is_spike else 1)

        self._noisy = noisy

    def submit(self, host_s, device_s, queue_s=0.0):
        """The host goes on at once. Returns when the device will have finished."""
        self.host += self._noisy(host_s)
        self.queue = max(self.queue, self.host + QUEUE_DELAY) + queue_s
        self.device = max(self.device, self.queue) + self._noisy(device_s)
        return self.device

    @property
    def npu_stream(self):
        """As `NPUStream::stream` in torch_npu, it waits until the task queue is empty."""
        self.host = max(self.host, self.queue)

    def kernel(self, host_s, cold_s):
        self.submit(host_s, cold_s / 2 if self.cache_is_warm else cold_s)
        self.cache_is_warm = True

    def synchronise(self):
        self.host = max(self.host, self.device)

    def install(self, monkeypatch):
        """The product's own clocks then run unchanged, on this time."""
        zero = torch.Tensor.zero_

        def zero_(tensor):
            if tensor.nbytes < FLUSH_BYTES:
                return zero(tensor)
            self.submit(EAGER_LAUNCH, tensor.nbytes / BYTES_PER_SECOND)
            self.cache_is_warm = False
            return tensor

        monkeypatch.setattr(torch.Tensor, "zero_", zero_)
        monkeypatch.setattr(race, "time", SimpleNamespace(perf_counter=lambda: self.host))
