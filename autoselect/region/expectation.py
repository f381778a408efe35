"""What a region's kernels must give on one case, found by running the site's own code."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from autoselect.backends.layout import Layout, analyse
from autoselect.dtypes import FLOATS, dtype_name, narrowest
from autoselect.formula import tree
from autoselect.pointwise import trial_data
from autoselect.pointwise.rehearsal import as_results, own_autograd
from autoselect.region.cases import Case
from autoselect.region.region import Region
from autoselect.region.site_code import AfterStep, Nudge, as_it_is, nan_unless_exact
from autoselect.selection.gate import (
    IN_GRADIENT,
    Array,
    Mask,
    conclude,
    flat64,
    lost,
    not_exact,
    same_or_both_nan,
    tensor_errors,
    worst_of,
)
from autoselect.store.decision import Verdict
from autoselect.tolerance import Bound, Tolerance, bound_for


class Site:
    """A region as one call reached it. `wanted` are the operands that need a gradient."""

    def __init__(
        self,
        region: Region,
        operands: Sequence[Any],
        layout: Layout,
        tolerance: str | Tolerance,
        wanted: Sequence[int] = (),
    ) -> None:
        self.region, self.wanted, self.reduces = region, wanted, layout.reduces
        self._tolerance, self.results = tolerance, len(tree.results(region.written))
        self._forms = {
            k: (x.dim(), *layout.spanned_by(x))
            for k, x in enumerate(operands)
            if torch.is_tensor(x)
        }
        # The original is no more precise than the narrowest of its steps.
        steps = [n.dtype for n in tree.walk(region.written) if n.args and n.dtype in FLOATS]
        self.narrowest = narrowest(steps)
        self.slack = max((op.atol for op, _ in region.axes), default=0.0)

    def bound(self, dtype: str) -> Bound:
        return bound_for(self._tolerance, dtype, self.slack)

    def _as_given(self, matrix: Tensor, position: int, shape: Sequence[int]) -> Tensor:
        """With the rank and the broadcasts that the code is written for."""
        rank, *spans = self._forms[position]
        if position == self.region.destination:
            matrix = matrix.clone()
        if rank == 0 and matrix.numel() == 1:  # Such a tensor does not widen the result.
            return matrix.reshape(())
        matrix = matrix.expand(
            [n if spanned else -1 for n, spanned in zip(shape, spans, strict=True)]
        )
        if not self.reduces:
            return matrix
        return matrix[0] if rank == 1 else matrix[(None,) * (rank - 2)]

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
            *earlier, result = (x.reshape(shape) for x in as_results(code(*given)))
            if grad is None:
                return [flat64(x) for x in (*earlier, result)]
            inputs = [leaves[k] for k in wanted]
            found = torch.autograd.grad(result, inputs, grad.to(result), materialize_grads=True)
        return [flat64(x) for x in (result, *found)]


class Expectation:
    """Without `by_value`, only the kind of each element is judged: finite, zero or exact."""

    def __init__(
        self, site: Site, case: Case, grad: Tensor | None = None, by_value: bool = True
    ) -> None:
        layout = analyse(case, site.reduces)
        assert layout is not None
        self.case, self.layout, self.grad = case, layout, grad
        self._site, self._by_value = site, by_value
        self.original = site.outputs(site.region.original, case, layout.shape, grad)
        self._truth = self._in_float64()

    def _in_float64(self, after: AfterStep = as_it_is) -> list[Array]:
        code = self._site.region.code
        wide = [trial_data.widened(x) for x in self.case]
        shape = self.layout.shape
        return self._site.outputs(lambda *xs: code.in_float64(xs, after), wide, shape, self.grad)

    @functools.cached_property
    def _rounding_noise(self) -> list[Array]:
        """How far the steps' roundings alone can move each element, their effects added up."""
        totals = [np.zeros_like(truth) for truth in self._truth]
        for step in self._site.region.code.rounding_steps:
            down, up = (self._in_float64(Nudge(step, sign)) for sign in (-1, 1))
            for total, truth, a, b in zip(totals, self._truth, down, up, strict=True):
                moved = np.fmax(np.abs(a - truth), np.abs(b - truth))
                total += np.where(np.isnan(moved), 0, moved)
        return totals

    @functools.cached_property
    def _has_infinite_operand(self) -> Mask:
        tensors = [x for x in self.case if isinstance(x, Tensor)]
        return np.logical_or.reduce([np.isinf(flat64(x, self.layout.shape)) for x in tensors])  # type: ignore[no-any-return]

    @functools.cached_property
    def _of_exact_steps(self) -> list[Array]:
        return self._in_float64(nan_unless_exact)

    def _is_not_as_finite(self, index: int, got: Array, dtype: str) -> Mask:
        theirs, truth = self.original[index], self._truth[index]
        is_not_finite = ~np.isfinite(theirs) & ~np.isfinite(truth)
        wrong = np.where(np.isfinite(got), is_not_finite, self._is_finite(index, dtype))
        if index < self._site.results:  # Later steps tell inf from -inf and from NaN.
            is_certain = is_not_finite & same_or_both_nan(theirs, truth)
            # A tail may be 0 or tiny, and times inf that is NaN or inf.
            has_tail = np.isnan(truth) | (np.isnan(got) & bool(self._site.slack))
            is_certain &= ~(self._has_infinite_operand & has_tail)
            wrong |= is_certain & ~same_or_both_nan(got, truth)
        return wrong

    def _is_finite(self, index: int, dtype: str) -> Mask:
        """Near the largest number either may round to inf, and the original be finite by luck."""
        limit = FLOATS[dtype].largest / 2
        return (np.abs(self.original[index]) < limit) & ~(np.abs(self._truth[index]) > limit)

    def _is_lost(self, index: int, got: Array, dtype: str) -> Mask:
        theirs, size = self.original[index], np.abs(self._truth[index])
        wrong = lost(got, theirs, size, dtype) & self._site.bound(dtype).keeps_small
        if wrong.any():  # Where steps cancel, the original's own roundings could give 0.
            wrong &= lost(got, theirs, size - 2 * self._rounding_noise[index], dtype)
        return wrong

    def _is_inexact(self, index: int, got: Array, dtype: str) -> Mask:
        theirs = self.original[index]
        # A 0 need not be the true value: in the tail of gelu even float64 cancels.
        wrong: Mask = (theirs == self._truth[index]) & (got != theirs) & (theirs != 0)
        wrong &= self._site.bound(dtype).keeps_exact
        return wrong & (self._of_exact_steps[index] == theirs) if wrong.any() else wrong

    def _errors(self, index: int, got: Array, dtype: str) -> Array:
        is_result = index < self._site.results
        wrong = self._is_not_as_finite(index, got, dtype)
        if is_result:
            wrong |= self._is_lost(index, got, dtype)
        narrow = narrowest([dtype, self._site.narrowest])
        bound = self._site.bound(narrow)
        # The order of a sum moves it by more than the rounding of a step.
        by_element = bound.strict and is_result and not self._site.reduces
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
        return distances(2 * self._rounding_noise[index]) if (errors > 1).any() else errors

    def _conclude(self, index: int, got: Array, errors: Array, shape: Sequence[int]) -> Verdict:
        shown = {} if errors.max() <= 1 else dict(enumerate(map(torch.as_tensor, self.case)))
        # A summed gradient has no one value of the larger operands.
        shown = {k: x for k, x in shown.items() if np.broadcast_shapes(x.shape, shape) == shape}
        inputs = [flat64(x, shape) for x in shown.values()]
        return conclude(errors, got, self.original[index], inputs, [f"x{k}" for k in shown])

    def _verdict(self, index: int, got: Array, dtype: str, shape: Sequence[int]) -> Verdict:
        with np.errstate(all="ignore"):
            verdict = self._conclude(index, got, self._errors(index, got, dtype), shape)
        if not verdict.passed or index >= self._site.results:
            return verdict
        if (wrong := self._is_inexact(index, got, dtype)).any():
            return not_exact(self._conclude(index, got, np.where(wrong, np.inf, 0.0), shape))
        return verdict

    def judge(self, results: Sequence[Tensor], gradients: Sequence[Tensor] = ()) -> Verdict:
        """`gradients` have the result's shape, as the kernels write them."""
        verdicts = [
            self._verdict(index, flat64(result), dtype_name(result.dtype), self.layout.shape)
            for index, result in enumerate(results)
        ]
        for index, terms in enumerate(gradients, 1):
            operand: Any = self.case[self._site.wanted[index - 1]]
            total = terms.cpu().double().sum_to_size(operand.shape).to(operand.dtype)
            verdict = self._verdict(index, flat64(total), dtype_name(total.dtype), operand.shape)
            reason = verdict.reason and IN_GRADIENT + verdict.reason
            verdicts.append(replace(verdict, reason=reason))
        return worst_of(verdicts) if verdicts[0].passed else verdicts[0]

    def original_error(self) -> float | None:
        dtype = self._site.narrowest
        errors = tensor_errors(self.original[0], self._truth[0], self._site.bound(dtype), dtype)
        return float(f"{errors.max():.3g}") if np.isfinite(errors.max()) else None
