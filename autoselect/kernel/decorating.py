"""`autoselect` on a Triton kernel, and on a package of them."""

import copy
from collections.abc import Iterable
from types import ModuleType
from typing import Any

from triton.runtime import Autotuner

from autoselect.core.errors import warn_once
from autoselect.core.tolerance import Tolerance
from autoselect.core.triton_internals import give_torch_kernels_through, is_jit
from autoselect.kernel import libentry, packages
from autoselect.kernel.selected import SelectedKernel


def _as_written(kernel: Any) -> Any:
    """For torch's tracers, which would take us for `heuristics` and drop `restore_value`."""
    if isinstance(kernel, SelectedKernel):
        return kernel.fn
    if is_jit(kernel) or not hasattr(kernel, "fn"):
        return kernel
    if (inner := _as_written(kernel.fn)) is kernel.fn:
        return kernel
    if "_as_written" not in vars(kernel):  # torch numbers kernels by their identity.
        wrapper = copy.copy(kernel)
        wrapper.fn, kernel._as_written = inner, wrapper
    return kernel._as_written


def select_kernel(kernel: Any, tolerance: str | Tolerance | None) -> Any:
    """Selection goes innermost, under copies of any `autotune`, `libentry` and other wrappers."""
    libentry.intercept_launches()
    give_torch_kernels_through(_as_written)
    if isinstance(kernel, SelectedKernel):
        return SelectedKernel(kernel.fn, tolerance)
    if is_jit(kernel):
        return SelectedKernel(kernel, tolerance)
    if libentry.has_known_cache(kernel):
        wrapper = libentry.with_empty_cache(kernel)
    else:
        wrapper = copy.copy(kernel)
        vars(wrapper).update({k: dict(v) for k, v in vars(kernel).items() if isinstance(v, dict)})
    if isinstance(kernel, Autotuner):
        # It times only the original, so its findings hold for both. `libtuner` saves this dict.
        wrapper.cache = kernel.cache
    wrapper.fn = select_kernel(kernel.fn, tolerance)
    return wrapper


def select_package(package: ModuleType, tolerance: str | Tolerance | None) -> ModuleType:
    name = package.__name__
    if name.partition(".")[0] == "autoselect":
        raise TypeError(f"{name} is part of autoselect, whose kernels are selected already")
    libentry.intercept_launches()
    packages.add(name, tolerance)
    if not packages.may_define_kernels(package):
        warn_once(
            f"no kernel in {name}",
            f"no Triton kernel is defined in {name}, so nothing changes. Pass the package that "
            "defines the kernels, or for torch code, the model or function",
        )
    return package


def select_packages_named(names: Iterable[str]) -> None:
    """They need not be imported yet. One that the program has decorated keeps its tolerance."""
    libentry.intercept_launches()
    for name in names:
        packages.add_if_new(name)
