"""What is known of one way in which a kernel is launched."""

from dataclasses import dataclass
from enum import Enum

from autoselect.tools.advice.stated import Stated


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
