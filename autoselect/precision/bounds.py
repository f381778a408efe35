"""How far from the reference a result may be, under each tolerance."""

from dataclasses import dataclass, replace

import numpy as np

from autoselect.core.dtypes import FLOATS
from autoselect.core.tolerance import Tolerance
from autoselect.precision.comparison import Array, Mask, same_or_both_nan

_DEFAULT = {"float32": 1e-5, "float16": 2.0**-10, "bfloat16": 2.0**-7}
_LOOSE = {"float32": 1e-4, "float16": 1e-3, "bfloat16": 1.6e-2}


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


def lost(got: Array, original: Array, least: Array, dtype: str) -> Mask:
    """Where a result is 0 and the original's is not, though `least` would not round to 0."""
    return np.asarray((got == 0) & (original != 0) & (least > FLOATS[dtype].smallest_subnormal / 2))


def root_mean_square(values: Array, dtype: str) -> float:
    finite = values[np.abs(values) <= FLOATS[dtype].largest]
    return float(np.sqrt(np.mean(finite**2))) if finite.size else 0.0


def tensor_errors(
    got: Array,
    target: Array,
    bound: Bound,
    dtype: str,
    noise: Array | float = 0.0,
    with_rms: bool = True,
) -> Array:
    """The rule for a whole region or kernel: |got - ref| <= rtol (|ref| + rms(ref)) + noise."""
    form = FLOATS[dtype]
    with np.errstate(all="ignore"):
        rms = root_mean_square(target, dtype) if with_rms else 0.0
        rtol = max(bound.rtol, bound.ulps * form.epsilon)
        floor = max(bound.atol, form.smallest_subnormal)
        allowed = np.maximum(rtol * (np.abs(target) + rms), floor) + noise
        errors = np.abs(got - target) / allowed
        overflows = np.isinf(got) & (np.sign(got) * target * (1 + rtol) > form.largest)
    errors[np.isnan(errors)] = np.inf
    errors[same_or_both_nan(got, target) | overflows] = 0
    return np.asarray(errors)
