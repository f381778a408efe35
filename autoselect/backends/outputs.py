"""What a warm call runs: it allocates the output as torch would, and launches into it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from autoselect.backends.layout import Argument, Layout, row_major_strides
from autoselect.backends.native.launch import CLaunch
from autoselect.backends.protocol import Launch


def into_new_output(
    launch: Launch, layout: Layout, operands: Sequence[Argument], dtype: torch.dtype
) -> Callable[..., Tensor]:
    if isinstance(launch, CLaunch) and (
        native := launch.allocating((layout.shape, layout.strides, dtype))
    ):
        return native
    tensors = {k: x for k, x in enumerate(operands) if isinstance(x, Tensor)}
    device, wanted = next(iter(tensors.values())).device, (layout.shape, layout.strides, dtype)
    alike = next((k for k, x in tensors.items() if (x.shape, x.stride(), x.dtype) == wanted), None)
    # `empty_like` is quicker, but torch_npu's is row-major whatever it is given.
    if layout.strides != row_major_strides(layout.shape):
        alike = None

    def run(*given: Any) -> Tensor:
        out = layout.empty(dtype, device) if alike is None else torch.empty_like(given[alike])
        launch(out, *given)
        return out

    return run


def into_new_outputs(
    launch: Launch,
    shape: tuple[int, ...],
    forms: Sequence[tuple[tuple[int, ...], torch.dtype]],
    device: torch.device,
) -> Callable[..., Any]:
    """For several results, each given by its strides and dtype."""
    if isinstance(launch, CLaunch) and (native := launch.allocating(*((shape, *f) for f in forms))):
        return native

    def run(*given: Any) -> tuple[Tensor, ...]:
        outputs = tuple(torch.empty_strided(shape, s, dtype=d, device=device) for s, d in forms)
        launch(*outputs, *given)
        return outputs

    return run


def reordered(run: Callable[..., Tensor], strides: tuple[int, ...]) -> Callable[..., Tensor]:
    """For an original whose result is not in the order of its operands."""

    def copied(*given: Any) -> Tensor:
        result = run(*given)
        return result.new_empty_strided(result.shape, strides).copy_(result)

    return copied


def into_operand(launch: Launch, position: int) -> Callable[..., Tensor]:
    def run(*given: Any) -> Tensor:
        out: Tensor = given[position]
        launch(out, *given)
        torch.autograd.graph.increment_version(out)
        return out

    return run
