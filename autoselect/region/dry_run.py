"""Runs the original once, to see what it does besides computing values. A kernel must match."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from autoselect.backends.layout import Form, Layout, row_major_strides
from autoselect.core.autograd import autocast_dtype, own_autograd
from autoselect.core.calls import MAX_PLANS, Function, as_results
from autoselect.core.torch_internals import base_of, writes_to
from autoselect.formula.program import Extent
from autoselect.precision import trial_data


@dataclass(frozen=True)
class OutputSpec:
    """What one call of the original gave, wrote and saved. Operands are named by position."""

    dtype: torch.dtype
    #: None if the result is row-major.
    strides: tuple[int, ...] | None = None
    #: For each dimension of the result, the operands' one that it is, or None if its size is 1.
    #: None if the result has the operands' shape.
    dims: tuple[int | None, ...] | None = None
    #: The operands that it wrote into, and those whose memory the result shares.
    written: frozenset[int] = frozenset()
    aliased: frozenset[int] = frozenset()
    #: What autograd keeps for the backward pass.
    saved: frozenset[int] = frozenset()
    saves_result: bool = False
    #: The dtype and strides of each result before the last, if there are several.
    earlier: tuple["OutputSpec", ...] = ()

    @property
    def results(self) -> tuple["OutputSpec", ...]:
        return (*self.earlier, self)

    def form(self, layout: Layout) -> Form:
        shape = layout.shape
        if self.dims is not None:
            shape = tuple(1 if dim is None else shape[dim] for dim in self.dims)
        return shape, self.strides or row_major_strides(shape), self.dtype

    def strides_for(self, layout: Layout) -> tuple[int, ...]:
        """Those that the layout must have, for a kernel to write the result in its own order."""
        _, strides, _ = self.form(layout)
        if self.dims is None:
            return strides
        steps = {dim: step for dim, step in zip(self.dims, strides, strict=True) if dim is not None}
        if not steps:
            return layout.strides
        row = 1 if len(layout.shape) - 1 in steps else layout.shape[-1]
        return tuple(steps[dim] * row if dim in steps else 1 for dim in range(len(layout.shape)))


def _form_of(result: Tensor, shape: tuple[int, ...], extent: Extent) -> OutputSpec | None:
    """None unless it has the sizes that a kernel would give it."""
    kept = {"elements": shape, "row values": shape[:-1]}.get(extent, ())
    if [n for n in result.shape if n != 1] != [n for n in kept if n != 1]:
        return None
    long = (dim for dim, size in enumerate(kept) if size != 1)
    dims = tuple(None if size == 1 else next(long) for size in result.shape)
    strides = None if result.stride() == row_major_strides(result.shape) else result.stride()
    return OutputSpec(result.dtype, strides, None if result.shape == shape else dims)


def _arrangement(x: Tensor) -> tuple[object, ...]:
    """What torch looks at when it lays out a result: the order of the strides, not their sizes."""
    steps = sorted({0, *x.stride()})
    return tuple(n == 1 for n in x.shape), tuple(map(steps.index, x.stride())), x.is_contiguous()


def _is_part_of(tensor: Tensor, whole: object) -> bool:
    return tensor is whole or base_of(tensor) is whole


class DryRuns:
    """Remembers each spec. A row-major result is taken to hold for other sizes as well."""

    def __init__(self, original: Function, may_write: bool, extent: Extent) -> None:
        self._original, self._may_write, self._extent = original, may_write, extent
        self._known: dict[tuple[object, ...], OutputSpec] = {}

    def output_spec(
        self, operands: Sequence[Any], shape: Sequence[int], training: bool = False
    ) -> OutputSpec | None:
        """None if the original raises, now or in its backward pass, or gives another shape."""
        tensors = [x for x in operands if isinstance(x, Tensor)]
        device = tensors[0].device
        kinds = tuple((x.dtype, training and x.requires_grad, _arrangement(x)) for x in tensors)
        any_size = (device, autocast_dtype(device.type), kinds)
        this_size = (*any_size, *((x.shape, x.stride()) for x in tensors))
        found = self._known.get(any_size) or self._known.get(this_size)
        if found is None and (found := self._watch(operands, tuple(shape), training)):
            if len(self._known) >= MAX_PLANS:
                self._known.clear()
            is_row_major = all(result.strides is None for result in found.results)
            self._known[any_size if is_row_major else this_size] = found
        return found

    def _copy_of(self, operand: Any, training: bool) -> Any:
        if not isinstance(operand, Tensor):
            return operand
        own = trial_data.copy_with_strides(operand) if self._may_write else operand.detach()
        return own.requires_grad_() if training and operand.requires_grad else own

    def _watch(
        self, operands: Sequence[Any], shape: tuple[int, ...], training: bool
    ) -> OutputSpec | None:
        saved: list[tuple[Tensor, int]] = []
        recording = own_autograd(lambda x: saved.append((x, writes_to(x))))
        # Inference tensors do not count their writes.
        with torch.inference_mode(False), torch.no_grad():
            given = [self._copy_of(x, training) for x in operands]
            tensors = {k: x for k, x in enumerate(given) if isinstance(x, Tensor)}
            versions = {k: writes_to(x) for k, x in tensors.items() if self._may_write}
            try:
                with recording if training else nullcontext():
                    results = as_results(self._original(*given))
            except Exception:
                return None
        # The graph holds the hook, so what stays in its list would never be freed.
        kept, saved[:] = list(saved), []
        if any(type(x) is not Tensor or x.requires_grad != training for x in results):
            return None
        forms = [form for x in results if (form := _form_of(x, shape, self._extent))]
        if len(forms) < len(results) or any(writes_to(x) != version for x, version in kept):
            return None
        *earlier, last = forms
        overlaps = (k for k, x in tensors.items() for y in results if trial_data.overlap(y, x))
        return replace(
            last,
            earlier=tuple(earlier),
            written=frozenset(k for k in versions if writes_to(given[k]) != versions[k]),
            aliased=frozenset(overlaps),
            saved=frozenset(k for k in tensors if any(_is_part_of(x, given[k]) for x, _ in kept)),
            saves_result=any(_is_part_of(x, results[-1]) for x, _ in kept),
        )
