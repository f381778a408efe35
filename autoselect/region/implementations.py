"""An implementation as a function of a region's operands, and how it runs on the gate's probes."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from autoselect.backends.layout import Layout
from autoselect.catalogue.implementation import Implementation
from autoselect.core import modes
from autoselect.core.calls import as_results
from autoselect.core.errors import UnsupportedError
from autoselect.formula.tree import Node
from autoselect.region import layers
from autoselect.region.call import Call
from autoselect.region.region import Region


@dataclass(frozen=True)
class Applied:
    implementation: Implementation
    #: Those of the layer that the region is read as.
    arguments: tuple[Any, ...]

    def _given(self, operands: Sequence[Any]) -> list[Any]:
        return [operands[x.value] if type(x) is Node else x for x in self.arguments]

    def accepts(self, operands: Sequence[Any]) -> bool:
        when = self.implementation.when
        return when is None or bool(when(*self._given(operands)))

    def flaw(self, operands: Sequence[Any]) -> str | None:
        return self.implementation.flaw(*self._given(operands))

    def __call__(self, *operands: Any) -> Any:
        """Ops run torch inside it, or one that calls its own op would never end."""
        token = modes.wants_originals.set(True)
        try:
            return self.implementation.function(*self._given(operands))
        finally:
            modes.wants_originals.reset(token)

    def on_probes(self, probes: Sequence[Any], like: Sequence[Any], layout: Layout) -> list[Tensor]:
        """Its results as matrices. `like` are the caller's operands, and `layout` is theirs."""
        whole = torch.broadcast_shapes(*(x.shape for x in probes if torch.is_tensor(x)))
        copies = [_with_rank_of(x, callers) for x, callers in zip(probes, like, strict=True)]
        if self.accepts(copies):
            results = as_results(self(*copies))
        else:
            chunks = _in_callers_shape(probes, whole, like, layout)
            if not self.accepts(chunks[0]) or (layout.reduces and whole[-1] != layout.columns):
                raise UnsupportedError("its `when` admits none of the gate's shapes")
            parts = zip(*(as_results(self(*chunk)) for chunk in chunks), strict=True)
            # The padding lies at the end, and a row may have given one value.
            kept = whole.numel() / (len(chunks) * layout.elements)
            stacked = [torch.stack(part).flatten() for part in parts]
            results = tuple(x[: round(kept * len(x))] for x in stacked)
        if not all(map(torch.is_tensor, results)):
            raise UnsupportedError("it does not return a tensor")
        return [x.reshape(*whole[:-1], -1) for x in results]


def _with_rank_of(probe: Any, callers: Any) -> Any:
    if not torch.is_tensor(probe):
        return probe
    sizes = [*probe.shape]
    while len(sizes) > callers.dim() and sizes[0] == 1:
        del sizes[0]
    return probe.reshape([1] * (callers.dim() - len(sizes)) + sizes).clone()


def _in_callers_shape(
    probes: Sequence[Any], whole: torch.Size, like: Sequence[Any], layout: Layout
) -> list[tuple[Any, ...]]:
    """The operands of as many calls as it takes. The last is padded with ones."""
    count = math.ceil(whole.numel() / layout.elements)
    shared = ("number", "scalar", "column") if layout.reduces else ("number", "scalar")
    columns = []
    for probe, callers, access in zip(probes, like, layout.accesses, strict=True):
        if access in shared:
            columns.append([_with_rank_of(probe, callers)] * count)
        else:
            padding = probe.new_ones(count * layout.elements - whole.numel())
            padded = torch.cat([probe.expand(whole).flatten(), padding])
            columns.append(list(padded.view(count, *layout.shape)))
    return list(zip(*columns, strict=True))


def applicable(region: Region, call: Call) -> dict[str, Applied]:
    """By name. A `when` that raises, as on a weight that is None, has said no."""
    found: dict[str, Applied] = {}
    for layer in () if region.destinations else layers.read(region.recognised):
        extent = "elements" if isinstance(layer.computes, str) else layer.computes.extent
        for each in layer.implementations if extent == region.extent else ():
            applied = Applied(each, layer.arguments)
            with suppress(Exception):
                if each.device in (None, call.backend.kind) and applied.accepts(call.operands):
                    found.setdefault(each.name, applied)
    return found
