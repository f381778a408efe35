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
from autoselect.region.site_code import Nudge
from autoselect.selection.gate import (
    Array,
    Mask,
    conclude,
    flat64,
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
    """Without `by_value`, only whether each element is finite is judged."""

    def __init__(
        self, site: Site, case: Case, grad: Tensor | None = None, by_value: bool = True
    ) -> None:
        layout = analyse(case, site.reduces)
        assert layout is not None
        self.case, self.layout, self.grad = case, layout, grad
        self._site, self._by_value = site, by_value
        self.original = site.outputs(site.region.original, case, layout.shape, grad)
        self._truth = self._in_float64()

    def _in_float64(self, nudge: Nudge | None = None) -> list[Array]:
        code = self._site.region.code
        wide = [trial_data.widened(x) for x in self.case]
        shape = self.layout.shape
        return self._site.outputs(lambda *xs: code.in_float64(xs, nudge), wide, shape, self.grad)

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

    def _errors(self, index: int, got: Array, dtype: str) -> Array:
        theirs, truth = self.original[index], self._truth[index]
        # Near the largest number either may round to inf, and the original may be finite by luck.
        limit = FLOATS[dtype].largest / 2
        is_finite = (np.abs(theirs) < limit) & ~(np.abs(truth) > limit)
        is_not_finite = ~np.isfinite(theirs) & ~np.isfinite(truth)
        errors = np.where(np.where(np.isfinite(got), is_not_finite, is_finite), np.inf, 0.0)
        if index < self._site.results:  # Later steps tell inf from -inf and from NaN.
            is_certain = is_not_finite & same_or_both_nan(theirs, truth)
            if self._site.slack:  # A tail may be 0 or tiny, and times inf that is NaN or inf.
                is_certain &= ~(self._has_infinite_operand & (np.isnan(got) | np.isnan(truth)))
            errors[is_certain & ~same_or_both_nan(got, truth)] = np.inf
        if not self._by_value or errors.any():
            return errors
        dtype = narrowest([dtype, self._site.narrowest])

        def distances(noise: Array | float) -> Array:
            bound = self._site.bound(dtype)
            to_truth = tensor_errors(got, truth, bound, dtype, noise)
            if not (to_truth > 1).any():
                return to_truth
            to_original = tensor_errors(got, theirs, bound, dtype, noise)
            return np.where(is_finite, np.where(to_truth > 1, to_original, to_truth), 0.0)

        errors = distances(0.0)
        return distances(2 * self._rounding_noise[index]) if (errors > 1).any() else errors

    def _verdict(self, index: int, got: Array, dtype: str, shape: Sequence[int]) -> Verdict:
        with np.errstate(all="ignore"):
            errors = self._errors(index, got, dtype)
        shown = {} if errors.max() <= 1 else dict(enumerate(map(torch.as_tensor, self.case)))
        # A summed gradient has no one value of the larger operands.
        shown = {k: x for k, x in shown.items() if np.broadcast_shapes(x.shape, shape) == shape}
        inputs = [flat64(x, shape) for x in shown.values()]
        return conclude(errors, got, self.original[index], inputs, [f"x{k}" for k in shown])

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
            reason = verdict.reason and f"in its gradient, {verdict.reason}"
            verdicts.append(replace(verdict, reason=reason))
        return worst_of(verdicts) if verdicts[0].passed else verdicts[0]

    def original_error(self) -> float | None:
        dtype = self._site.narrowest
        errors = tensor_errors(self.original[0], self._truth[0], self._site.bound(dtype), dtype)
        return float(f"{errors.max():.3g}") if np.isfinite(errors.max()) else None
