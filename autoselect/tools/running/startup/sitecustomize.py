"""Python imports this first in each process of a program that `autoselect run` has started.

It waits for the program to import torch or Triton. Until then it loads nothing that the program
might want to configure, or to replace with a module of its own.
"""

from __future__ import annotations  # A child process may be an older Python.

import os
import sys
from contextlib import suppress
from importlib import import_module, machinery, util

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# pathlib would import a dozen modules.
_HERE = os.path.dirname(__file__)  # noqa: PTH120
_ROOT = _HERE.rsplit(os.sep, 4)[0]
_WATCHED = (
    *("torch", "torch._dynamo", "triton.runtime.jit", "triton.runtime.interpreter"),
    *("autoselect.kernel.selected", "autoselect.runtime.call_counts"),
)


def _hooks() -> Any:
    """From the copy of autoselect that started the program, which need not be on its path."""
    if "autoselect" not in sys.modules:
        spec: Any = machinery.PathFinder.find_spec("autoselect", [_ROOT])
        sys.modules["autoselect"] = package = util.module_from_spec(spec)
        spec.loader.exec_module(package)
    return import_module("autoselect.tools.running.hooks")


class _Loader:
    """Stands in for a module's own loader, until that has run."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        with suppress(Exception):  # The program then runs without us.
            _hooks().install(module)


class _Watcher:
    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name not in _WATCHED:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec: Any = hasattr(finder, "find_spec") and finder.find_spec(name, path, target)
            if spec:
                spec.loader = _Loader(spec.loader)
                return spec
        return None


def _start() -> None:
    sys.path[:] = [folder for folder in sys.path if folder != _HERE]
    sys.meta_path.insert(0, _Watcher())
    # This file hides the installation's own, which must still run.
    if machinery.PathFinder.find_spec(__name__):
        del sys.modules[__name__]
        import_module(__name__)


if __name__ == "sitecustomize":
    _start()
