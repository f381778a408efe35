"""What a served call still has to ask on a device. The race times these questions too."""

from collections.abc import Callable
from typing import Any

import torch

from autoselect.backends.protocol import Backend
from autoselect.core import modes
from autoselect.core.calls import Function
from autoselect.core.torch_internals import StopRecomputation


def guarded(
    run: Function, incumbent: Function, backend: Backend, on_failure: Callable[[Exception], object]
) -> Function:
    """On a device, storage formats vary under one signature, and a launch may compile."""
    if backend.launch_is_certain:
        return run

    def checked(*operands: Any) -> torch.Tensor:
        if all(backend.can_read(x) for x in operands if isinstance(x, torch.Tensor)):
            try:
                return run(*operands)
            except StopRecomputation:
                raise
            except Exception as error:
                on_failure(error)
        return incumbent(*operands)

    return checked


def unless_it_raises(
    run: Function, incumbent: Function, on_failure: Callable[[Exception], object]
) -> Function:
    def checked(*operands: Any) -> torch.Tensor:
        try:
            return run(*operands)
        except StopRecomputation:
            raise
        except Exception as error:
            on_failure(error)
        return incumbent(*operands)

    return checked


def unless_captured(run: Function, incumbent: Function, backend: Backend) -> Function:
    is_capturing = backend.is_capturing
    return lambda *operands: (incumbent if is_capturing() else run)(*operands)


def only_if_captured(run: Function, incumbent: Function, backend: Backend) -> Function:
    is_capturing, is_verifying = backend.is_capturing, modes.is_verifying.get
    return lambda *operands: (run if is_capturing() or is_verifying() else incumbent)(*operands)
