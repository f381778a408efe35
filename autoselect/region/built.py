"""A candidate of an op or a region, as a backend's kernel."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from autoselect.backends.layout import Argument, Layout
from autoselect.backends.native.launch import CLaunch
from autoselect.backends.protocol import Kernel, Launch, LaunchSettings
from autoselect.formula.program import Program
from autoselect.precision import trial_data
from autoselect.region.backward import Backward
from autoselect.selection.subject import Built


@dataclass(frozen=True, eq=False)
class BuiltKernel(Built):
    program: Program
    kernel: Kernel
    #: The results, for a kernel that looks them up.
    table: Tensor | None = None
    #: In training, the gradients' formulas and the kernel that writes them all.
    backward: tuple[Backward, Kernel] | None = None
    #: For a form that was invented for a range of values, and is right only there.
    domain: tuple[float, float] | None = None

    @property
    def dtypes(self) -> list[torch.dtype]:
        return [getattr(torch, dtype) for dtype in self.program.output_dtypes]

    def launch(self, layout: Layout, settings: LaunchSettings) -> Launch:
        launch = self.kernel.bind(layout, settings)
        if self.table is None:
            return launch
        assert isinstance(launch, CLaunch)
        return launch.reading(self.table)

    def run(
        self, operands: Sequence[Argument], layout: Layout, settings: LaunchSettings
    ) -> list[Tensor] | None:
        """Into new, poisoned outputs, with a total's terms. None if part of one was unwritten."""
        device, layout = (
            next(x.device for x in operands if isinstance(x, Tensor)),
            layout.with_terms,
        )
        forms = zip(self.dtypes, self.program.output_extents, strict=True)
        outputs = [layout.empty(dtype, device, extent) for dtype, extent in forms]
        launch = self.launch(layout, settings)
        return outputs if trial_data.fills(outputs, lambda: launch(*outputs, *operands)) else None

    def run_with_gradients(
        self, operands: Sequence[Any], grad: Tensor, layout: Layout, settings: LaunchSettings
    ) -> list[Tensor] | None:
        """The result, and then the gradients before any sum over a broadcast."""
        assert self.backward
        (backward, kernel), results = self.backward, self.run(operands, layout, settings)
        if results is None:
            return None
        gradients = [layout.empty(dtype, grad.device) for dtype in backward.dtypes]
        given = backward.arguments(operands, results[0], grad)
        launch = kernel.bind(backward.layout(layout.with_terms), settings)
        write = partial(launch, *gradients, *given)
        return [*results, *gradients] if trial_data.fills(gradients, write) else None
