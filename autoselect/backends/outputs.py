"""What a warm call runs: it allocates the output as torch would, and launches into it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from autoselect.backends.layout import Argument, Form, row_major_strides
from autoselect.backends.native.launch import CLaunch
from autoselect.backends.protocol import Launch


def into_new_output(
    launch: Launch, form: Form, operands: Sequence[Argument]
) -> Callable[..., Tensor]:
    if isinstance(launch, CLaunch) and (native := launch.allocating(form)):
        return native
    tensors = {k: x for k, x in enumerate(operands) if isinstance(x, Tensor)}
    (shape, strides, dtype), device = form, next(iter(tensors.values())).device
    alike = next((k for k, x in tensors.items() if (x.shape, x.stride(), x.dtype) == form), None)
    # `empty_like` is quicker, but torch_npu's is row-major whatever it is given.
    if strides != row_major_strides(shape):
        alike = None

    def run(*given: Any) -> Tensor:
        if alike is None:
            out = torch.empty_strided(shape, strides, dtype=dtype, device=device)
        else:
            out = torch.empty_like(given[alike])
        launch(out, *given)
        return out

    return run


def into_outputs(
    launch: Launch, targets: Sequence[Form | int], device: torch.device
) -> Callable[..., Any]:
    """For results that are several, or in place. Each is new, or goes into the numbered operand."""
    forms = [target for target in targets if not isinstance(target, int)]
    written = [target for target in targets if isinstance(target, int)]
    if isinstance(launch, CLaunch) and not written and (native := launch.allocating(*forms)):
        return native

    def new(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    def run(*given: Any) -> Any:
        outputs = [given[each] if isinstance(each, int) else new(*each) for each in targets]
        launch(*outputs, *given)
        for k in written:
            torch.autograd.graph.increment_version(given[k])
        return tuple(outputs) if outputs[1:] else outputs[0]

    return run


def copied_into(form: Form, run: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """For an original whose result is in another order or dtype than a kernel writes."""
    shape, strides, dtype = form

    def copied(*given: Any) -> Tensor:
        result = run(*given)
        return result.new_empty_strided(shape, strides, dtype=dtype).copy_(result.reshape(shape))

    return copied
