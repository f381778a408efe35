"""What is known of one way in which a kernel is launched."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum

from autoselect.tools.advice.stated import Stated, Type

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
    #: The arguments that it gives but whose values cannot be read, with a number's type if that is
    #: certain. An integer is `i32` here, though Triton widens one that needs more bits.
    unvalued: dict[str, Type | None] = field(default_factory=dict)


@dataclass(frozen=True)
class LaunchCall:
    """One `kernel[grid](...)` in the source."""

    file: str
    line: int
    #: One for each set of values that the code before it can choose.
    launches: list[Launch]
    #: The arguments that may be something other than floats, whatever `--dtype` says.
    doubted: frozenset[str]
    #: The text of each argument that follows the batch or the sequence.
    by_batch: dict[str, str]


def programs_in(grid: Grid) -> int:
    """An axis of unknown size counts as one program for each core."""
    return math.prod(axis if isinstance(axis, int) else CORES for axis in grid)


def programs_run(launches: Sequence[Launch]) -> int:
    """In all the calls that were recorded, or else in the largest launch."""
    recorded = sum(launch.calls * programs_in(launch.grid) for launch in launches if launch.calls)
    return recorded or max((programs_in(launch.grid) for launch in launches), default=CORES)
