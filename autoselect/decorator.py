"""`@autoselect`, on whatever it is put on."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, overload

import torch

from autoselect.model.capture import capture_function, capture_module
from autoselect.tolerance import Tolerance, parse_tolerance
from autoselect.triton_internals import is_launchable

Target = TypeVar("Target")


@overload
def autoselect(target: Target, /, *, tolerance: str | Tolerance | None = None) -> Target: ...
@overload
def autoselect(*, tolerance: str | Tolerance | None = None) -> Callable[[Target], Target]: ...
def autoselect(target: Any = None, /, *, tolerance: str | Tolerance | None = None) -> Any:
    """Choose formulations by measurement in a function, method, module, module class or kernel.

    A module or a class is changed in place and returned. `tolerance` overrides the configured one.

    >>> import torch
    >>> @autoselect
    ... def swiglu(gate, up):
    ...     return torch.nn.functional.silu(gate) * up
    >>> swiglu(torch.tensor([-1.0, 1.0]), torch.tensor([2.0, 3.0]))
    tensor([-0.5379,  2.1932])
    """
    parsed = None if tolerance is None else parse_tolerance(tolerance)
    if target is None:
        return functools.partial(autoselect, tolerance=parsed)
    if is_launchable(target):
        from autoselect.kernel.selected import select_kernel

        return select_kernel(target, parsed)
    if isinstance(target, torch.nn.Module):
        capture_module(target, parsed)
        return target
    if isinstance(target, type) and issubclass(target, torch.nn.Module):
        target.forward = capture_function(target.forward, parsed)  # type: ignore[method-assign,unused-ignore]
        return target
    if isinstance(target, staticmethod | classmethod):
        return type(target)(capture_function(target.__func__, parsed))
    if isinstance(target, type) or not callable(target) or inspect.iscoroutinefunction(target):
        raise TypeError(
            "@autoselect goes on a function, a method, an nn.Module or its class, or a Triton "
            f"kernel, not on {target!r}"
        )
    return capture_function(target, parsed)
