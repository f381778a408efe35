"""What is known of one way in which a kernel is launched."""

from dataclasses import dataclass, field
from enum import Enum

from autoselect.tools.advice.stated import Stated, Type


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
