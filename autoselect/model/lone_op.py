"""Whether a site that reads as one op really is that op, and may use the op's own decision."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from autoselect.backends.layout import Layout
from autoselect.catalogue.definition import Definition
from autoselect.pointwise import trial_data
from autoselect.pointwise.recognition import Function
from autoselect.pointwise.rehearsal import Conduct, own_autograd
from autoselect.region.region import Region
from autoselect.selection import probes
from autoselect.selection.gate import Array, flat64


def _outputs(function: Function, operands: Sequence[Tensor], training: bool) -> list[Array]:
    with own_autograd():
        leaves = [x.clone().requires_grad_(training) for x in operands]
        result = function(*leaves)
        if not training:
            return [flat64(result)]
        found = torch.autograd.grad(result, leaves, torch.ones_like(result), materialize_grads=True)
    return [flat64(x) for x in (result, *found)]


class LoneOp:
    def __init__(self, region: Region, op: Definition) -> None:
        self._region, self._op = region, op
        self._agrees: dict[tuple[torch.device, bool], bool] = {}

    def _gives_the_same_values(self, given: Sequence[Any], layout: Layout, training: bool) -> bool:
        like = given[0]
        operands: list[Any] = [x.to(like) for x in probes.moderate_operands(len(given))]
        if layout.reduces:  # The site's code is written for this rank and this length of row.
            part = trial_data.part_to_time(given, layout, len(operands[0]))
            operands = [trial_data.noise_like(x, k, positive=False) for k, x in enumerate(part)]
        pairs = zip(
            _outputs(self._region.original, operands, training),
            _outputs(self._op.incumbent, operands, training),
            strict=True,
        )
        # `2 ** x` and exp2 are different kernels of torch's, and may differ in the last place.
        form = torch.finfo(like.dtype)
        return all(np.allclose(a, b, 2 * form.eps, form.tiny, equal_nan=True) for a, b in pairs)

    def is_the_op(
        self, operands: Sequence[Tensor], layout: Layout, conduct: Conduct, training: bool
    ) -> bool:
        """`x ** 0.5` has sqrt's values, but saves its input where sqrt saves its result."""
        if not all(map(torch.is_tensor, operands)):
            return False
        if conduct != self._op.conduct(operands, layout.shape, training):
            return False
        if (case := (operands[0].device, training)) not in self._agrees:
            self._agrees[case] = self._gives_the_same_values(operands, layout, training)
        return self._agrees[case]
