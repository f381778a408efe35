"""Signs that a timing measured the machine's other work, and not the code."""

import contextlib
import math
import statistics
from collections.abc import Sequence
from pathlib import Path

# Losing a core to another process costs a time slice, which is at least this long.
TIME_SLICE_S = 1e-3
# A timing is held up if a thread spent this share of it waiting for a core.
_WAITING_SHARE = 1 / 3
# Noise alone does not make the usual call this many times slower than the best.
_SLOWDOWN = 5

Waits = dict[str, int]


def waits_for_a_core() -> Waits:
    """Nanoseconds so far, for each of this process's threads. Empty where Linux does not tell."""
    waits = {}
    for statistics_file in Path("/proc/self/task").glob("*/schedstat"):
        with contextlib.suppress(OSError):  # The thread has ended.
            waits[statistics_file.parent.name] = int(statistics_file.read_bytes().split()[1])
    return waits


def was_held_up(seconds: float, before: Waits) -> bool:
    now = waits_for_a_core()
    waited_s = max((now[t] - before[t] for t in now.keys() & before.keys()), default=0) / 1e9
    return waited_s > max(TIME_SLICE_S, _WAITING_SHARE * seconds)


def has_slowed_down(times: Sequence[float], fastest: float, calls: int) -> bool:
    """Times are of one call, and were taken in batches of `calls`."""
    usual = statistics.median_low(times) if times else math.inf
    return _SLOWDOWN * fastest < usual < math.inf and (usual - fastest) * calls > TIME_SLICE_S
