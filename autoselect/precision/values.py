"""The rule for an op: each value is judged by itself, against a float64 reference."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from autoselect.core.dtypes import FLOATS
from autoselect.precision import slack
from autoselect.precision.bounds import Bound, lost, root_mean_square
from autoselect.precision.comparison import Array, Mask, conclude, flat64, same_or_both_nan
from autoselect.precision.verdict import Verdict, not_exact


class ValueOracle:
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
        may_share_faults: bool = False,
    ) -> None:
        """With `may_share_faults`, a result may be NaN or inf where the incumbent's is."""
        self.operands, self._may_share_faults = inputs, may_share_faults
        self.inputs = [flat64(operand, incumbent.shape) for operand in inputs]
        self.incumbent = flat64(incumbent)
        self._reference, self._bound = reference, bound
        self.dtype, self._form = dtype, FLOATS[dtype]
        self.expected = self._true_values(self.inputs)
        with np.errstate(all="ignore"):
            self.allowed = self._allowance(self.expected)
            if not bound.strict:
                self.allowed += self._measured_slack(np.abs(self.incumbent - self.expected))
            exempt = np.zeros(self.expected.shape, dtype=bool)
            if is_exempt is not None and not bound.strict:
                exempt |= is_exempt(*self.inputs)
            for values in () if bound.probes_nan else self.inputs:
                exempt |= np.isnan(values)
            for values in self.inputs:
                exempt |= domain is not None and (values < domain[0]) | (values > domain[1])
        self._exempt = np.flatnonzero(exempt)

    def _measured_slack(self, incumbents_errors: Array) -> Array:
        return slack.by_input(self.inputs, incumbents_errors, self.allowed)

    def of_a_sample(self) -> "ValueOracle":
        """A few values do not show all of the incumbent's errors, so they get slack unmeasured."""
        if not self._bound.strict:
            rms = root_mean_square(self.expected, self.dtype)
            self.allowed += min(slack.MOST, self._bound.rtol * rms)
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

    def judge(self, results: Sequence[torch.Tensor]) -> Verdict:
        return self._judge(flat64(results[0]))

    def judge_apart_from_exactness(self, result: torch.Tensor) -> Verdict:
        return self._judge(flat64(result), may_be_inexact=True)

    def judge_incumbent(self) -> Verdict:
        return self._judge(self.incumbent)

    def _judge(self, got: Array, may_be_inexact: bool = False) -> Verdict:
        with np.errstate(all="ignore"):
            errors = self._errors(got, self.expected, self.allowed)
            errors[self._exempt] = 0
            suspects = np.flatnonzero(errors > 1)
            may_flush = self._bound.may_flush_subnormals and self.dtype != "float16"
            excuses = self._flushed_targets(suspects) if may_flush else []
            lowest = errors[suspects]
            for target in excuses:
                lowest = np.minimum(lowest, self._errors(got[suspects], target))
            if got is not self.incumbent:
                theirs = self.incumbent[suspects]
                agreement = self._errors(got[suspects], theirs)
                excused = (np.isfinite(theirs) | self._may_share_faults) & (agreement <= 1)
                lowest = np.where(excused, agreement, lowest)
            errors[suspects] = lowest
            errors[self._lost(got)] = np.inf
        verdict = self._conclude(errors, got)
        if not verdict.passed or may_be_inexact or not self._bound.keeps_exact:
            return verdict
        is_inexact = (self.incumbent == self.expected) & (got != self.expected)
        is_inexact[self._exempt] = False
        if is_inexact.any():
            return not_exact(self._conclude(np.where(is_inexact, np.inf, 0.0), got))
        return verdict

    def _lost(self, got: Array) -> Mask:
        found: Mask = (got == 0) & self._bound.keeps_small
        found[self._exempt] = False
        least = np.abs(self.expected[found]) * (1 - max(self._bound.rtol, self._form.epsilon))
        found[found] = lost(got[found], self.incumbent[found], least, self.dtype)
        return found

    def _conclude(self, errors: Array, got: Array) -> Verdict:
        names = "xyz" if len(self.inputs) <= 3 else [f"x{k}" for k in range(len(self.inputs))]
        return conclude(errors, got, self.expected, self.inputs, names[: len(self.inputs)])
