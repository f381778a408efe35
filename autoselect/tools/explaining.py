"""`explain`: what was accelerated in a piece of code, what was not, and why."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from autoselect.backends import ACCELERATOR_TYPES
from autoselect.runtime import call_counts
from autoselect.runtime.dispatcher import forget_shortcuts
from autoselect.tools.report.explanation import Explanation, fill


def _now() -> float:
    """Once the devices have finished, so that queued work counts where it was asked for."""
    for api in (getattr(torch, kind, None) for kind in ACCELERATOR_TYPES):
        if api and api.is_initialized() and not api.is_current_stream_capturing():
            api.synchronize()
    return time.perf_counter()


@contextmanager
def explain() -> Iterator[Explanation]:
    """Watch the code in a `with` block, on every thread. The result is filled in when it ends.

    Print it, or give it to `export_report`. Its savings are estimates, from the races' times.

    >>> import torch
    >>> with explain() as seen:
    ...     result = ops.tanh(torch.ones(1000, dtype=torch.float64))
    >>> [(each.what, each.reason) for each in seen.skipped]
    [('tanh', 'unsupported dtype: no kernel takes float64')]
    """
    counts, seen = call_counts.CallCounts(), Explanation()
    with call_counts.listening(counts):
        forget_shortcuts()
        start = _now()
        try:
            yield seen
        finally:
            seconds = _now() - start
            with call_counts.lock:
                fill(seen, counts, seconds)
