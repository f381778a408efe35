"""How long a call keeps a device busy, apart from what its launch costs the host."""

from collections.abc import Callable
from typing import Any

import torch

# More than the L2 cache of an A3 (192 MB) or of any NVIDIA GPU.
FLUSH_BYTES = 2**28
# Each attempt holds the device back with this many flushes.
_FLUSHES = (2, 8, 32)


class EventStopwatch:
    """Puts events around one call, behind writes that empty the cache and hold the device back.

    The whole call is then queued before the device reaches it, so no launch is in the time.
    """

    def __init__(self, api: Any, device: torch.device) -> None:
        """`api` is torch.cuda or torch.npu."""
        self._api, self._device = api, device

    def __call__(self, run: Callable[[], object]) -> float:
        with self._api.device(self._device):
            scratch = torch.empty(FLUSH_BYTES // 4, dtype=torch.int32, device=self._device)
            for flushes in _FLUSHES:
                seconds, was_queued_in_time = self._attempt(run, scratch, flushes)
                if was_queued_in_time:
                    break
        # A call that waits for the device itself is never in time, and its gaps are counted.
        return seconds

    def _attempt(
        self, run: Callable[[], object], scratch: torch.Tensor, flushes: int
    ) -> tuple[float, bool]:
        start, end = (self._api.Event(enable_timing=True) for _ in range(2))
        for _ in range(flushes):
            scratch.zero_()
        start.record()
        run()
        end.record()
        # torch_npu's task queue passes launches on later, and an event that waits there also
        # reads as not reached. Asking for the raw stream waits for that queue, but not the device.
        getattr(self._api.current_stream(self._device), "npu_stream", None)
        was_queued_in_time = not start.query()
        self._api.synchronize(self._device)
        return start.elapsed_time(end) / 1e3, was_queued_in_time
