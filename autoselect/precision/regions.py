"""The rule for a region: its kernels are judged as a whole, against the user's own code."""

import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from autoselect.backends.layout import Argument, Layout, layout_of
from autoselect.core.autograd import own_autograd
from autoselect.core.calls import as_results
from autoselect.core.dtypes import FLOATS, dtype_name, narrowest
from autoselect.core.tolerance import Tolerance
from autoselect.formula import tree
from autoselect.formula.program import TOTALS, Extent
from autoselect.formula.tree import Node
from autoselect.precision import region_probes, trial_data
from autoselect.precision.bounds import Bound, bound_for, lost, tensor_errors
from autoselect.precision.comparison import (
    Array,
    Mask,
    as_stored,
    conclude,
    flat64,
    same_or_both_nan,
)
from autoselect.precision.gate import Oracle
from autoselect.precision.region_probes import Case
from autoselect.precision.steps import AfterStep, Nudge, Original, as_it_is, nan_unless_exact
from autoselect.precision.verdict import IN_GRADIENT, Verdict, not_exact, worst_of

# Sums of whole numbers up to this are exact in any order.
_SMALL_WHOLE = 64
_TIMES_THE_USUAL_ERROR = 8


class RegionRule:
    """For a region as one call reached it."""

    table_source: ClassVar[str] = "the original"

    def __init__(
        self,
        original: Original,
        written: Node,
        extent: Extent,
        destinations: Collection[int],
        operands: Sequence[Any],
        layout: Layout,
        tolerance: str | Tolerance,
        slack: float,
        wanted: Sequence[int] = (),
    ) -> None:
        """`slack` is the largest `atol` of its ops. `wanted` are the operands with a gradient."""
        self.original, self.wanted, self.reduces = original, wanted, layout.reduces
        self._tolerance, self.slack = tolerance, slack
        self._extent, self._destinations = extent, destinations
        self.results, self._dtype = len(tree.results(written)), getattr(torch, written.dtype)
        self._device = next(x.device for x in operands if torch.is_tensor(x))
        self._forms = {
            k: (x.dim(), *layout.spanned_by(x))
            for k, x in enumerate(operands)
            if torch.is_tensor(x)
        }
        # The original is no more precise than the narrowest of its steps.
        steps = [n.dtype for n in tree.walk(written) if n.args and n.dtype in FLOATS]
        self.narrowest = narrowest(steps)

    @property
    def identity(self) -> object:
        """Call sites share a key, but a kernel is judged against each one's own code."""
        return self.original.digest

    def table(self, every_value: Tensor) -> Tensor:
        table: Tensor = self.original.on_matrices(every_value[None].clone())
        return table.reshape(-1)

    def bound(self, dtype: str) -> Bound:
        return bound_for(self._tolerance, dtype, self.slack)

    def incoming_gradient(self, layout: Layout) -> Any:
        """Of the result's extent. A total's is that of each term, and is 16-bit data widened."""
        like = layout.empty(self._dtype, self._device, self._extent)
        grad: Any = trial_data.noise_like(like, 99, positive=False)
        return grad.to(self._dtype).float() if self._extent in TOTALS else grad

    def _oracle(self, case: Case, by_value: bool = True) -> "RegionOracle":
        if not self.wanted:
            return RegionOracle(self, case, None, by_value)
        grad = self.incoming_gradient(layout_of(case, self.reduces))
        return RegionOracle(self, case, grad if by_value else grad.fill_(1), by_value)

    def on_probes(self, operands: Sequence[Argument], layout: Layout) -> Iterator["RegionOracle"]:
        for case in region_probes.hard(operands, layout, self.bound(self.narrowest)):
            yield self._oracle(case, by_value=False)
        noise = region_probes.noise(operands, layout)
        yield self._oracle(region_probes.whole_numbers(noise, layout), by_value=False)
        yield from map(self._oracle, region_probes.at_every_scale(noise, layout))

    def scalars_used(self, operands: Sequence[Any], layout: Layout) -> list[str]:
        return [
            repr(x if access == "number" else region_probes.as_scalar(x).item())
            for x, access in zip(operands, layout.accesses, strict=True)
            if access in ("scalar", "number")
        ]

    def on_callers_data(self, operands: Sequence[Argument], layout: Layout) -> Iterator[Oracle]:
        case = trial_data.Sample(layout, self._device, region_probes.ELEMENTS).of_operands(operands)
        return map(self._oracle, region_probes.at_every_scale(case, layout))

    def on_sample(self, operands: Sequence[Argument], grad: Tensor | None = None) -> "RegionOracle":
        return RegionOracle(self, list(operands), grad)

    def _as_given(self, matrix: Tensor, position: int, shape: Sequence[int]) -> Tensor:
        """With the broadcasts that the code is written for."""
        rank, *spans = self._forms[position]
        if position in self._destinations:
            matrix = matrix.clone()
        if rank == 0 and matrix.numel() == 1:  # Such a tensor does not widen the result.
            return matrix.reshape(())
        return matrix.expand(
            [n if spanned else -1 for n, spanned in zip(shape, spans, strict=True)]
        )

    def outputs(
        self, code: Callable[..., Any], case: Case, shape: Sequence[int], grad: Tensor | None
    ) -> list[Array]:
        """The results, and given `grad` the gradient of each wanted operand."""
        wanted = () if grad is None else self.wanted
        with own_autograd():
            leaves: list[Any] = [
                x.detach().requires_grad_(k in wanted) if isinstance(x, Tensor) else x
                for k, x in enumerate(case)
            ]
            given = [
                self._as_given(x, k, shape) if k in self._forms else x for k, x in enumerate(leaves)
            ]
            *earlier, result = as_results(code(*given))
            if grad is None:
                return [flat64(x, shape) for x in (*earlier, result)]
            result, incoming = torch.broadcast_tensors(result, grad.to(result))
            inputs = [leaves[k] for k in wanted]
            found = torch.autograd.grad(result, inputs, incoming, materialize_grads=True)
        return [flat64(result, shape), *map(flat64, found)]


class RegionOracle:
    """Without `by_value`, only the kind of each element is judged: finite, zero or exact."""

    def __init__(
        self, rule: RegionRule, case: Case, grad: Tensor | None = None, by_value: bool = True
    ) -> None:
        self.operands, self.layout, self.grad = case, layout_of(case, rule.reduces), grad
        self._rule, self._by_value = rule, by_value
        self.original = rule.outputs(rule.original.on_matrices, case, self.layout.shape, grad)
        self._truth = self._in_float64()

    def _in_float64(self, after: AfterStep = as_it_is) -> list[Array]:
        code = self._rule.original
        wide = [trial_data.widened(x) for x in self.operands]
        shape = self.layout.shape
        return self._rule.outputs(lambda *xs: code.in_float64(xs, after), wide, shape, self.grad)

    @functools.cached_property
    def _rounding_noise(self) -> list[Array]:
        """How far the steps' roundings alone can move each element, their effects added up."""
        totals = [np.zeros_like(truth) for truth in self._truth]
        for step in self._rule.original.rounding_steps:
            down, up = (self._in_float64(Nudge(step, sign)) for sign in (-1, 1))
            for total, truth, a, b in zip(totals, self._truth, down, up, strict=True):
                moved = np.fmax(np.abs(a - truth), np.abs(b - truth))
                total += np.where(np.isnan(moved), 0, moved)
        return totals

    def _noise_of_sums(self, index: int) -> Array:
        """From the original's own error in each row of a gradient.

        A nudge moves a whole row one way, so it cancels where the row's mean is subtracted.
        """
        operand: Any = self.operands[self._rule.wanted[index - 1]]
        own = np.nan_to_num(self.original[index] - self._truth[index], nan=0, posinf=0, neginf=0)
        rows = own.reshape(-1, operand.shape[-1])
        usual: Array = np.median(np.abs(rows), axis=1).repeat(rows.shape[1])
        return _TIMES_THE_USUAL_ERROR * usual

    @functools.cached_property
    def _has_infinite_operand(self) -> Mask:
        tensors = [x for x in self.operands if isinstance(x, Tensor)]
        return np.logical_or.reduce([np.isinf(flat64(x, self.layout.shape)) for x in tensors])  # type: ignore[no-any-return]

    @functools.cached_property
    def _is_of_whole_numbers(self) -> bool:
        rows = (flat64(x) for x in self.operands if isinstance(x, Tensor) and x.shape[-1] > 1)
        return all(np.all((x % 1 == 0) & (np.abs(x) <= _SMALL_WHOLE)) for x in rows)

    @functools.cached_property
    def _of_exact_steps(self) -> list[Array]:
        return self._in_float64(nan_unless_exact)

    def _is_not_as_finite(self, index: int, got: Array, dtype: str) -> Mask:
        theirs, truth = self.original[index], self._truth[index]
        is_not_finite = ~np.isfinite(theirs) & ~np.isfinite(truth)
        wrong = np.where(np.isfinite(got), is_not_finite, self._is_finite(index, dtype))
        if index < self._rule.results:  # Later steps tell inf from -inf and from NaN.
            is_certain = is_not_finite & same_or_both_nan(theirs, truth)
            # A tail may be 0 or tiny, and times inf that is NaN or inf.
            has_tail = np.isnan(truth) | (np.isnan(got) & bool(self._rule.slack))
            is_certain &= ~(self._has_infinite_operand & has_tail)
            wrong |= is_certain & ~same_or_both_nan(got, truth)
        return wrong

    def _is_finite(self, index: int, dtype: str) -> Mask:
        """Near the largest number either may round to inf, and the original be finite by luck."""
        limit = FLOATS[dtype].largest / 2
        return (np.abs(self.original[index]) < limit) & ~(np.abs(self._truth[index]) > limit)

    def _is_lost(self, index: int, got: Array, dtype: str) -> Mask:
        theirs, size = self.original[index], np.abs(self._truth[index])
        wrong = lost(got, theirs, size, dtype) & self._rule.bound(dtype).keeps_small
        if wrong.any():  # Where steps cancel, the original's own roundings could give 0.
            wrong &= lost(got, theirs, size - 2 * self._rounding_noise[index], dtype)
        return wrong

    def _is_inexact(self, index: int, got: Array, dtype: str) -> Mask:
        theirs = self.original[index]
        if self._rule.reduces and not self._is_of_whole_numbers:  # Then an exact sum is luck.
            return np.zeros(len(theirs), dtype=bool)
        # A 0 need not be the true value: in the tail of gelu even float64 cancels.
        wrong: Mask = (theirs == self._truth[index]) & (got != theirs) & (theirs != 0)
        wrong &= self._rule.bound(dtype).keeps_exact
        return wrong & (self._of_exact_steps[index] == theirs) if wrong.any() else wrong

    def _errors(self, index: int, got: Array, dtype: str) -> Array:
        is_result = index < self._rule.results
        wrong = self._is_not_as_finite(index, got, dtype)
        if is_result:
            wrong |= self._is_lost(index, got, dtype)
        narrow = narrowest([dtype, self._rule.narrowest])
        bound = self._rule.bound(narrow)
        # The order of a sum moves it by more than the rounding of a step.
        by_element = bound.strict and is_result and not self._rule.reduces
        if wrong.any() or not (self._by_value or by_element):
            return np.where(wrong, np.inf, 0.0)

        def distances(noise: Array | float) -> Array:
            def to(target: Array) -> Array:
                return tensor_errors(got, target, bound, narrow, noise, with_rms=not by_element)

            to_truth = to(self._truth[index])
            if not (to_truth > 1).any():
                return to_truth
            nearer = np.where(to_truth > 1, to(self.original[index]), to_truth)
            return np.where(self._is_finite(index, dtype), nearer, 0.0)

        errors = distances(0.0)
        if not (errors > 1).any():
            return errors
        of_sums = self._noise_of_sums(index) if self._rule.reduces and not is_result else 0
        return distances(2 * self._rounding_noise[index] + of_sums)

    def _conclude(self, index: int, got: Array, errors: Array, shape: Sequence[int]) -> Verdict:
        shown = {} if errors.max() <= 1 else dict(enumerate(map(torch.as_tensor, self.operands)))
        # A summed gradient has no one value of the larger operands.
        shown = {k: x for k, x in shown.items() if np.broadcast_shapes(x.shape, shape) == shape}
        inputs = [flat64(x, shape) for x in shown.values()]
        return conclude(errors, got, self.original[index], inputs, [f"x{k}" for k in shown])

    def _verdict(self, index: int, got: Array, dtype: str, shape: Sequence[int]) -> Verdict:
        with np.errstate(all="ignore"):
            verdict = self._conclude(index, got, self._errors(index, got, dtype), shape)
        if not verdict.passed or index >= self._rule.results:
            return verdict
        if (wrong := self._is_inexact(index, got, dtype)).any():
            return not_exact(self._conclude(index, got, np.where(wrong, np.inf, 0.0), shape))
        return verdict

    def judge(self, results: Sequence[Tensor]) -> Verdict:
        """Any gradients follow the results, and have their shape, as the kernels write them."""
        results, gradients = results[: self._rule.results], results[self._rule.results :]
        shape = self.layout.shape
        verdicts = [
            self._verdict(index, flat64(result, shape), dtype_name(result.dtype), shape)
            for index, result in enumerate(results)
        ]
        for index, terms in enumerate(gradients, 1):
            operand: Any = self.operands[self._rule.wanted[index - 1]]
            total = terms.cpu().double().sum_to_size(operand.shape).to(operand.dtype)
            verdict = self._verdict(index, flat64(total), dtype_name(total.dtype), operand.shape)
            reason = verdict.reason and IN_GRADIENT + verdict.reason
            verdicts.append(replace(verdict, reason=reason))
        return worst_of(verdicts) if verdicts[0].passed else verdicts[0]

    def judge_incumbent(self) -> Verdict:
        dtype = self._rule.narrowest
        errors = tensor_errors(self.original[0], self._truth[0], self._rule.bound(dtype), dtype)
        return Verdict(as_stored(errors.max()))
