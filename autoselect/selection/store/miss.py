"""A key that `frozen` mode wanted and did not find."""

from dataclasses import dataclass

from autoselect.core.keys import Kind


@dataclass(frozen=True)
class Miss:
    """For an op, enough to make the same call again. Other kinds need the user's program."""

    key_id: str
    subject: str
    kind: Kind
    dtype: str
    device_type: str
    tolerance: str
    shape_key: str
    threads: int
    shapes: tuple[tuple[int, ...], ...]
    strides: tuple[tuple[int, ...], ...]
    #: Each of an op's arguments: a number as text, or nothing for an operand.
    constants: tuple[str, ...] = ()
    location: str | None = None
    #: How the nearest stored decision differs, if there is one.
    reason: str | None = None
