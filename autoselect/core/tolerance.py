"""The tolerance that a user asks for."""

import math
import re
from dataclasses import dataclass

from autoselect.core.errors import InputError, unknown

PROFILES = ("default", "strict", "loose")


@dataclass(frozen=True)
class Tolerance:
    """A value passes if |got - ref| <= atol + rtol * |ref|, or is within 1 ULP.

    >>> with configure(tolerance=Tolerance(1e-3)):
    ...     warm("exp", "fp32", [64], progress=False)[0].tolerance
    'rtol=0.001,atol=0.0'
    """

    __module__ = "autoselect.saved"  # Where a pickle finds it.
    rtol: float
    atol: float = 0.0

    def __post_init__(self) -> None:
        for name in ("rtol", "atol"):
            value = getattr(self, name)
            if not isinstance(value, int | float) or not 0 <= value < math.inf:
                raise InputError(f"{name} must be a finite number of at least 0, not {value!r}")
            object.__setattr__(self, name, float(value))

    def __str__(self) -> str:
        return f"rtol={self.rtol!r},atol={self.atol!r}"


def parse_tolerance(given: object) -> str | Tolerance:
    """Accept a profile, a Tolerance, or one in text: `rtol=1e-3,atol=0`, `Tolerance(1e-3, 0)`."""
    if isinstance(given, Tolerance):
        return given
    text = re.sub(r"\s", "", str(given).lower())
    if text in PROFILES:
        return text
    number = r"((?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)"
    inner = re.sub(r"^tolerance\((.*)\)$", r"\1", text)
    if found := re.fullmatch(rf"(?:rtol=)?{number},(?:atol=)?{number}", inner):
        return Tolerance(float(found[1]), float(found[2]))
    raise unknown("tolerance", str(given), [*PROFILES, "rtol=1e-3,atol=1e-6"])
