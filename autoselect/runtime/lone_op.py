"""Whether a region that reads as one op really is that op, and may use the op's own decision."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from autoselect.backends.layout import Layout
from autoselect.catalogue.definition import Definition
from autoselect.core.autograd import own_autograd
from autoselect.core.calls import Function
from autoselect.precision import probes, trial_data
from autoselect.precision.agreement import agree_to_last_place
from autoselect.precision.comparison import Array, flat64
from autoselect.region.dry_run import OutputSpec
from autoselect.region.region import Region, region_of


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
        self._region, self.op = region, op
        self._agrees: dict[tuple[torch.device, bool], bool] = {}

    def _gives_the_same_values(self, given: Sequence[Any], layout: Layout, training: bool) -> bool:
        like = given[0]
        operands: list[Any] = [x.to(like) for x in probes.moderate_operands(len(given))]
        if layout.reduces:  # The user's code is written for this rank and this length of row.
            part = trial_data.part_to_time(given, layout, len(operands[0]))
            operands = [trial_data.noise_like(x, k, positive=False) for k, x in enumerate(part)]
        pairs = zip(
            _outputs(self._region.original, operands, training),
            _outputs(self.op.incumbent, operands, training),
            strict=True,
        )
        return all(agree_to_last_place(got, expected, like.dtype) for got, expected in pairs)

    def is_the_op(
        self, operands: Sequence[Tensor], layout: Layout, spec: OutputSpec, training: bool
    ) -> bool:
        """`x ** 0.5` has sqrt's values, but saves its input where sqrt saves its result."""
        if not all(map(torch.is_tensor, operands)):
            return False
        if spec != region_of(self.op, operands[0].dtype).output_spec(
            operands, layout.shape, training
        ):
            return False
        if (case := (operands[0].device, training)) not in self._agrees:
            self._agrees[case] = self._gives_the_same_values(operands, layout, training)
        return self._agrees[case]
