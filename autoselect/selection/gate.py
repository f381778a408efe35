"""Judges results against a float64 reference, and says in words where they go wrong."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from autoselect.dtypes import FLOATS
from autoselect.selection import slack
from autoselect.store.decision import Example, Verdict
from autoselect.tolerance import Bound

Array = NDArray[np.float64]
Mask = NDArray[np.bool_]

IN_GRADIENT = "in its gradient, "


def flat64(tensor: torch.Tensor, shape: Sequence[int] | None = None) -> Array:
    """Widened on the host: Ascend computes float64 as float32."""
    host = tensor.detach().cpu().double()
    return (host if shape is None else host.expand(*shape)).reshape(-1).numpy()


def _number(value: float, digits: int = 7) -> str:
    return "NaN" if np.isnan(value) else f"{value:.{digits}g}"


def _ordinariness(inputs: Sequence[Array], where: NDArray[np.intp]) -> Array:
    """Low for the inputs that a reader would find most telling: near 1, and short to write."""
    score = np.zeros(len(where))
    for values in (operand[where] for operand in inputs):
        score += np.nan_to_num(np.abs(np.log2(np.abs(values))), nan=300, posinf=200)
        score += 0.5 * (values % 0.25 != 0) + 0.001 * (values < 0)
    return score


def conclude(
    errors: Array, got: Array, expected: Array, inputs: Sequence[Array], names: Sequence[str]
) -> Verdict:
    """`errors` are fractions of the tolerance, and inf where a result is of the wrong kind."""
    if not errors.size:
        return Verdict(0.0)
    worst = int(errors.argmax())
    error = float(f"{errors[worst]:.3g}") if np.isfinite(errors[worst]) else None
    if errors[worst] <= 1:
        return Verdict(error)
    if error is None:
        wrong = np.flatnonzero(np.isinf(errors))
        with np.errstate(all="ignore"):
            worst = int(wrong[_ordinariness(inputs, wrong).argmin()])
    at = ", ".join(f"{n}={_number(v[worst])}" for n, v in zip(names, inputs, strict=True))
    digits = 9 if _number(got[worst]) == _number(expected[worst]) else 7
    example = Example(at, _number(got[worst], digits), _number(expected[worst], digits))
    return Verdict(error, f"{example.result} at {at}, expected {example.expected}", example)


def not_exact(verdict: Verdict) -> Verdict:
    """A later cast or comparison would turn that last bit into a whole step."""
    return replace(verdict, reason=f"{verdict.reason}, where the original is exact")


def without_values(verdict: Verdict) -> Verdict:
    """For a verdict on the caller's data, none of which may be stored."""
    if verdict.example is None:
        return verdict
    what = "gradient" if str(verdict.reason).startswith(IN_GRADIENT) else "result"
    return Verdict(verdict.error, f"its {what} is not the original's on the caller's data")


def worst_of(verdicts: Sequence[Verdict]) -> Verdict:
    return max(verdicts, key=lambda v: (not v.passed, np.inf if v.error is None else v.error))


def same_or_both_nan(a: Array, b: Array) -> Mask:
    return np.asarray((a == b) | (np.isnan(a) & np.isnan(b)))


def lost(got: Array, original: Array, least: Array, dtype: str) -> Mask:
    """Where a result is 0 and the original's is not, though `least` would not round to 0."""
    return np.asarray((got == 0) & (original != 0) & (least > FLOATS[dtype].smallest_subnormal / 2))


class Standard:
    """What an op's results must be on given inputs, under the per-value rule."""

    def __init__(
        self,
        inputs: Sequence[torch.Tensor],
        reference: Callable[..., torch.Tensor],
        incumbent: torch.Tensor,
        dtype: str,
        bound: Bound,
        is_exempt: Callable[..., Mask] | None = None,
        domain: tuple[float, float] | None = None,
    ) -> None:
        self.inputs = [flat64(operand, incumbent.shape) for operand in inputs]
        self.incumbent = flat64(incumbent)
        self._reference, self._bound = reference, bound
        self._dtype, self._form = dtype, FLOATS[dtype]
        self.expected = self._true_values(self.inputs)
        with np.errstate(all="ignore"):
            self._allowed = self._allowance(self.expected)
            if not bound.strict:
                self._allowed += self._measured_slack(np.abs(self.incumbent - self.expected))
            exempt = np.zeros(self.expected.shape, dtype=bool)
            if is_exempt is not None and not bound.strict:
                exempt |= is_exempt(*self.inputs)
            for values in () if bound.probes_nan else self.inputs:
                exempt |= np.isnan(values)
            for values in self.inputs:
                exempt |= domain is not None and (values < domain[0]) | (values > domain[1])
        self._exempt = np.flatnonzero(exempt)

    def _measured_slack(self, incumbents_errors: Array) -> Array:
        return slack.by_input(self.inputs, incumbents_errors, self._allowed)

    def of_a_sample(self) -> "Standard":
        """A few values do not show all of the incumbent's errors, so they get slack unmeasured."""
        if not self._bound.strict:
            rms = _root_mean_square(self.expected, self._dtype)
            self._allowed += min(slack.MOST, self._bound.rtol * rms)
            self._bound = replace(self._bound, keeps_small=False)
        return self

    def _true_values(self, inputs: Sequence[Array]) -> Array:
        # Copies, because a user's reference may work in place.
        return flat64(self._reference(*(torch.from_numpy(values.copy()) for values in inputs)))

    def _allowance(self, target: Array) -> Array:
        binade = (target.view(np.int64) & (0x7FF << 52)).view(np.float64)
        ulp = np.maximum(binade, self._form.smallest_normal) * self._form.epsilon
        relative = self._bound.atol + self._bound.rtol * np.abs(target)
        return np.asarray(np.maximum(relative, self._bound.ulps * ulp))

    def _errors(self, got: Array, target: Array, allowed: Array | None = None) -> Array:
        allowed = self._allowance(target) if allowed is None else allowed
        errors = np.subtract(got, target)
        np.abs(errors, out=errors)
        errors /= allowed
        odd = np.flatnonzero(~np.isfinite(errors))
        g, t = got[odd], target[odd]
        # Within the allowance of the largest number, rounding may go to inf.
        overflows = np.isinf(g) & (np.sign(g) * t + allowed[odd] > self._form.largest)
        errors[odd] = np.where(same_or_both_nan(g, t) | overflows, 0.0, np.inf)
        if self._bound.signs_zero:
            errors[(got == 0) & (target == 0) & (np.signbit(got) != np.signbit(target))] = np.inf
        return errors

    def _flushed_targets(self, where: NDArray[np.intp]) -> list[Array]:
        inputs = [values[where] for values in self.inputs]
        zeroed = [np.where(np.abs(v) < self._form.smallest_normal, v * 0, v) for v in inputs]
        choices = [
            [v] if same_or_both_nan(v, z).all() else [v, z]
            for v, z in zip(inputs, zeroed, strict=True)
        ]
        return [self._true_values(choice) for choice in list(itertools.product(*choices))[1:]]

    def judge(self, result: torch.Tensor | None, may_share_faults: bool = False) -> Verdict:
        """No result measures the incumbent. With `may_share_faults`, its NaN and inf excuse too."""
        got = self.incumbent if result is None else flat64(result)
        with np.errstate(all="ignore"):
            errors = self._errors(got, self.expected, self._allowed)
            errors[self._exempt] = 0
            suspects = np.flatnonzero(errors > 1)
            may_flush = self._bound.may_flush_subnormals and self._dtype != "float16"
            excuses = self._flushed_targets(suspects) if may_flush else []
            lowest = errors[suspects]
            for target in excuses:
                lowest = np.minimum(lowest, self._errors(got[suspects], target))
            if result is not None:
                theirs = self.incumbent[suspects]
                agreement = self._errors(got[suspects], theirs)
                excused = (np.isfinite(theirs) | may_share_faults) & (agreement <= 1)
                lowest = np.where(excused, agreement, lowest)
            errors[suspects] = lowest
            errors[self._lost(got)] = np.inf
        verdict = self._conclude(errors, got)
        if not verdict.passed or not self._bound.keeps_exact:
            return verdict
        is_inexact = (self.incumbent == self.expected) & (got != self.expected)
        is_inexact[self._exempt] = False
        if is_inexact.any():
            return not_exact(self._conclude(np.where(is_inexact, np.inf, 0.0), got))
        return verdict

    def _lost(self, got: Array) -> Mask:
        least = np.abs(self.expected) * (1 - max(self._bound.rtol, self._form.epsilon))
        least[self._exempt] = 0
        return lost(got, self.incumbent, least, self._dtype) & self._bound.keeps_small

    def _conclude(self, errors: Array, got: Array) -> Verdict:
        names = "xyz" if len(self.inputs) <= 3 else [f"x{k}" for k in range(len(self.inputs))]
        return conclude(errors, got, self.expected, self.inputs, names[: len(self.inputs)])


def _root_mean_square(values: Array, dtype: str) -> float:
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
        rms = _root_mean_square(target, dtype) if with_rms else 0.0
        rtol = max(bound.rtol, bound.ulps * form.epsilon)
        floor = max(bound.atol, form.smallest_subnormal)
        allowed = np.maximum(rtol * (np.abs(target) + rms), floor) + noise
        errors = np.abs(got - target) / allowed
        overflows = np.isinf(got) & (np.sign(got) * target * (1 + rtol) > form.largest)
    errors[np.isnan(errors)] = np.inf
    errors[same_or_both_nan(got, target) | overflows] = 0
    return np.asarray(errors)
