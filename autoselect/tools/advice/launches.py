"""What is known of one way in which a kernel is launched."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum

from autoselect.tools.advice.stated import Stated

#: The most vector cores that an A3 has.
CORES = 48


class Programs(Enum):
    """Along one axis of a grid whose size the source does not state."""

    #: It grows with a tensor's shape, without limit.
    BY_SHAPE = "one for each part of a tensor"
    #: As in `min(rows, cores)`, or the device's number of cores itself.
    BY_CORES = "at most one for each core"
    UNKNOWN = "unknown"


Grid = tuple[int | Programs, ...]


@dataclass(frozen=True)
class Launch:
    stated: Stated
    grid: Grid = (Programs.UNKNOWN,)
    #: How often a recorded program made it, or None for one that is read from the source.
    calls: int | None = None


def programs_run(launches: Sequence[Launch]) -> int:
    """In all of their calls. An axis of unknown size counts as one program for each core."""

    def programs(launch: Launch) -> int:
        return math.prod(axis if isinstance(axis, int) else CORES for axis in launch.grid)

    recorded = sum(launch.calls * programs(launch) for launch in launches if launch.calls)
    return recorded or max(map(programs, launches), default=CORES)
