"""The packages whose kernels are selected, and the way from a launch to its selection.

No object of a package is replaced. A launch is caught in Triton's own class, so it does not matter
who holds the kernel or when it was made, and a call from another jit function is not affected.
"""

import functools
from pathlib import Path
from types import ModuleType
from typing import Any

from triton.runtime import JITFunction
from triton.runtime.interpreter import InterpretedFunction

from autoselect.core.tolerance import Tolerance
from autoselect.core.triton_internals import is_launchable
from autoselect.kernel.selected import SelectedKernel, this_thread

_tolerances: dict[str, str | Tolerance | None] = {}


def add(package: str, tolerance: str | Tolerance | None) -> None:
    _intercept_launches()
    _tolerances[package] = tolerance
    _nearest_package.cache_clear()


def add_if_new(package: str) -> None:
    add(package, _tolerances.get(package))
    if package == "__main__":  # Its name in a process that `multiprocessing` has spawned.
        add_if_new("__mp_main__")


@functools.cache
def _nearest_package(module: str) -> str | None:
    holders = [package for package in _tolerances if f"{module}.".startswith(f"{package}.")]
    return max(holders, key=len, default=None)


def selection_of(jit: Any) -> SelectedKernel | None:
    """None unless it belongs to a selected package."""
    # Not `__module__`: FlagGems generates kernels outside its package, with an op's globals.
    package = _nearest_package(jit.fn.__globals__.get("__name__"))
    if package is None or this_thread.as_written is jit:
        return None
    selected: SelectedKernel | None = vars(jit).get("_autoselect")
    if selected is None or selected.tolerance != _tolerances[package]:
        selected = vars(jit)["_autoselect"] = SelectedKernel(jit, _tolerances[package])
    return selected


def _intercept_run(kind: Any) -> None:
    tritons_run = kind.run

    @functools.wraps(tritons_run)
    def run(jit: Any, /, *args: Any, **keywords: Any) -> Any:
        selected = selection_of(jit)
        if selected is None:
            return tritons_run(jit, *args, **keywords)
        return selected.run(*args, **keywords)

    kind.run = run


def _intercept_indexing(kind: Any) -> None:
    tritons_getitem = kind.__getitem__

    def getitem(jit: Any, grid: Any) -> Any:
        selected = selection_of(jit)
        if selected is None:
            return tritons_getitem(jit, grid)
        return functools.partial(selected.run, grid=grid)

    kind.__getitem__ = getitem


@functools.cache
def _intercept_launches() -> None:
    _intercept_run(JITFunction)
    if hasattr(InterpretedFunction, "run"):
        _intercept_run(InterpretedFunction)
    else:  # triton-ascend's interpreter launches without it.
        _intercept_indexing(InterpretedFunction)


def may_define_kernels(package: ModuleType) -> bool:
    """Submodules are read and not imported, since they may need something that is absent."""
    files = [file for top in getattr(package, "__path__", ()) for file in Path(top).rglob("*.py")]
    if own_file := getattr(package, "__file__", None):
        files.append(Path(own_file))
    if not files:  # As in a notebook.
        return any(map(is_launchable, vars(package).values()))
    sources = (file.read_bytes() for file in files if file.is_file())
    return any(b"triton" in source and b"jit" in source for source in sources)
