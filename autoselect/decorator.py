"""`@autoselect`, on whatever it is put on."""

import functools
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar, overload

import torch

from autoselect.core.tolerance import Tolerance
from autoselect.core.triton_internals import is_launchable
from autoselect.model.capture import capture_class, capture_function, capture_module
from autoselect.model.options import Compiler, Options, parse_options

Target = TypeVar("Target")


@overload
def autoselect(
    target: Target,
    /,
    *,
    tolerance: str | Tolerance | None = None,
    compiler: Compiler | None = None,
    dynamic: bool | None = None,
    capture: str = "whole",
) -> Target: ...
@overload
def autoselect(
    *,
    tolerance: str | Tolerance | None = None,
    compiler: Compiler | None = None,
    dynamic: bool | None = None,
    capture: str = "whole",
) -> Callable[[Target], Target]: ...
def autoselect(
    target: Any = None,
    /,
    *,
    tolerance: str | Tolerance | None = None,
    compiler: Compiler | None = None,
    dynamic: bool | None = None,
    capture: str = "whole",
) -> Any:
    """Choose formulations by measurement in a function, method, module, module class or kernel.

    A module or a class is changed in place and returned. `tolerance` overrides the configured one.

    Given an imported package or Python module, it selects in every Triton kernel that is defined
    there, in submodules imported later too, and returns the package.

    The other options are for model code. `compiler` is a Dynamo backend, such as "inductor", that
    compiles all but the regions where our kernels beat it. `dynamic` is as in `torch.compile`.
    `capture="blocks"` starts quickly, by tracing only the modules that hold regions, once each.

    >>> import torch
    >>> @autoselect
    ... def swiglu(gate, up):
    ...     return torch.nn.functional.silu(gate) * up
    >>> swiglu(torch.tensor([-1.0, 1.0]), torch.tensor([2.0, 3.0]))
    tensor([-0.5379,  2.1932])
    """
    options = parse_options(tolerance, compiler, dynamic, capture)
    if target is None:
        return functools.partial(_decorate, options=options)
    return _decorate(target, options)


def _decorate_kernels(target: Any, options: Options) -> Any:
    is_package = isinstance(target, ModuleType)
    if options != Options(options.tolerance):
        what = f"the Triton kernels of {target.__name__}" if is_package else "a kernel"
        raise TypeError(f"compiler, dynamic and capture are for model code, not for {what}")
    from autoselect.kernel.decorating import select_kernel, select_package

    return (select_package if is_package else select_kernel)(target, options.tolerance)


def _decorate(target: Any, options: Options) -> Any:
    if isinstance(target, ModuleType) or is_launchable(target):
        return _decorate_kernels(target, options)
    if isinstance(target, torch.nn.Module):
        capture_module(target, options)
        return target
    if isinstance(target, type) and issubclass(target, torch.nn.Module):
        capture_class(target, options)
        return target
    if isinstance(target, staticmethod | classmethod):
        return type(target)(_decorate(target.__func__, options))
    if isinstance(target, type) or not callable(target) or inspect.iscoroutinefunction(target):
        raise TypeError(
            "@autoselect goes on a function, a method, an nn.Module or its class, a Triton "
            f"kernel, or an imported package of kernels, not on {target!r}"
        )
    if options.capture == "blocks":
        raise TypeError(f'capture="blocks" needs an nn.Module or its class, not {target!r}')
    return capture_function(target, options)
