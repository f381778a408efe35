"""The precision contract: how far from the reference a result may be."""

import math
import re
from dataclasses import dataclass, replace

from autoselect.dtypes import FLOATS
from autoselect.errors import InputError, unknown

PROFILES = ("default", "strict", "loose")

_DEFAULT = {"float32": 1e-5, "float16": 2.0**-10, "bfloat16": 2.0**-7}
_LOOSE = {"float32": 1e-4, "float16": 1e-3, "bfloat16": 1.6e-2}


@dataclass(frozen=True)
class Tolerance:
    """A value passes if |got - ref| <= atol + rtol * |ref|, or is within 1 ULP.

    >>> with configure(tolerance=Tolerance(1e-3)):
    ...     warm("exp", "fp32", [64], progress=False)[0].tolerance
    'rtol=0.001,atol=0.0'
    """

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


@dataclass(frozen=True)
class Bound:
    """A tolerance made concrete for one dtype and one op."""

    rtol: float
    atol: float
    ulps: int = 1
    strict: bool = False
    may_flush_subnormals: bool = False
    probes_nan: bool = True
    signs_zero: bool = False
    #: Whether a result must not be 0 where the original's is not.
    keeps_small: bool = False
    #: Whether a result must be exact where the original's is.
    keeps_exact: bool = False

    def with_flushing(self) -> "Bound":
        """For a value that is seen never to become the operand of a log, a root or a divisor."""
        if self.strict:
            return self
        return replace(
            self, atol=max(self.atol, 1e-30), may_flush_subnormals=True, keeps_small=False
        )


def bound_for(tolerance: str | Tolerance, dtype: str, op_atol: float = 0.0) -> Bound:
    """`op_atol` is the slack that a user has given an op of their own."""
    if isinstance(tolerance, Tolerance):
        atol = max(tolerance.atol, op_atol)
        return Bound(tolerance.rtol, atol, keeps_small=not atol)
    if tolerance == "strict":
        ulps = 4 if dtype == "float32" else 1
        return Bound(0, 0, ulps, strict=True, signs_zero=True, keeps_small=True, keeps_exact=True)
    if tolerance == "loose":
        return Bound(_LOOSE[dtype], max(_LOOSE[dtype], op_atol), probes_nan=False).with_flushing()
    atol = max(op_atol, FLOATS[dtype].smallest_subnormal)
    return Bound(_DEFAULT[dtype], atol, keeps_small=not op_atol, keeps_exact=not op_atol)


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
