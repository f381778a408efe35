"""Catches each launch that a program makes, in the classes that launch. Nothing here may fail it.

Every wrapper is named `run` and calls the original directly: selection tells an autotuner's timing
runs by the names of the frames above it.
"""

import copy
import functools
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from types import FrameType, ModuleType
from typing import Any

from autoselect.tools.recording import description, journal

# From an autotuner's `kernel_call` down to a jit function, through any wrappers.
_MAX_FRAMES = 16


class _ThisThread(threading.local):
    #: The launch under way. Those of its kernel inside it are its trials, or itself further down.
    launch: "_Launch | None" = None


_this_thread = _ThisThread()
# Not `functools.cache`, which Dynamo skips if it traces a launch.
_hooked: set[type] = set()


def _is_timing_run(frame: FrameType | None) -> bool:
    for _ in range(_MAX_FRAMES):
        if frame is None:
            break
        if frame.f_code.co_name == "kernel_call" and "tuner" in frame.f_code.co_filename:
            return True
        frame = frame.f_back
    return False


class _Launch:
    """It is counted as it ends, even by an error: a tile that does not fit is worth advice."""

    def __init__(
        self, launcher: Any, args: tuple[Any, ...], keywords: dict[str, Any], grid: Any
    ) -> None:
        self._kernel, self._args, self.keywords = description.kernel_under(launcher), args, keywords
        self._grid, self._sizes = grid, description.sizes_of(grid)
        #: What to launch with, so that the program's function is not called a further time.
        self.grid = self._note_grid if callable(grid) else grid
        #: Whether a launch of the same kernel inside it knows better, and counts in its place.
        self.defers = False

    def _note_grid(self, meta: Any) -> Any:
        grid = self._grid(meta)
        self._sizes = description.sizes_of(grid)
        return grid

    def __enter__(self) -> "_Launch":
        outer = self._outer = _this_thread.launch
        self.counts: bool = self.keywords.get("warmup") is not True
        self.counts = self.counts and not _is_timing_run(sys._getframe(1))
        if outer and outer._kernel == self._kernel and self.counts:
            self.counts, outer.counts = outer.defers, outer.counts and not outer.defers
        _this_thread.launch = self
        return self

    def __exit__(self, *_: object) -> None:
        _this_thread.launch = self._outer
        if self.counts and self._kernel:
            with suppress(Exception):
                launch = self._kernel.describe(self._args, self.keywords, self._sizes)
                journal.count(self._kernel, launch)


def _hide_frame(error: BaseException) -> None:
    """So that a traceback reads as it does without us."""
    error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next


def _with_grid(keywords: dict[str, Any], launch: _Launch) -> dict[str, Any]:
    return {**keywords, "grid": launch.grid} if "grid" in keywords else keywords


def _around_jit(original: Callable[..., Any]) -> Callable[..., Any]:
    def run(kernel: Any, /, *args: Any, **keywords: Any) -> Any:
        with suppress(Exception):
            _hook_library_entries()
        with _Launch(kernel, args, keywords, keywords.get("grid")) as launch:
            try:
                return original(kernel, *args, **_with_grid(keywords, launch))
            except BaseException as error:
                _hide_frame(error)
                raise

    return run


def _around_interpreter(original: Callable[..., Any]) -> Callable[..., Any]:
    def run(executor: Any, /, *args: Any, **keywords: Any) -> Any:
        with _Launch(executor, args, keywords, executor.grid) as launch:
            executor = copy.copy(executor)  # The program may hold it, and launch it again.
            executor.grid = launch.grid
            try:
                return original(executor, *args, **keywords)
            except BaseException as error:
                _hide_frame(error)
                raise

    return run


def _around_library_entry(original: Callable[..., Any]) -> Callable[..., Any]:
    def run(entry: Any, /, *args: Any, **keywords: Any) -> Any:
        with _Launch(entry, args, keywords, keywords.get("grid")) as launch:
            launch.defers = launch.counts
            try:
                result = original(entry, *args, **_with_grid(keywords, launch))
            except BaseException as error:
                _hide_frame(error)
                raise
            with suppress(Exception):
                _, constexprs = result
                launch.keywords = {**constexprs, **keywords}
            return result

    return run


def _hook(kind: type, method: str, around: Callable[[Any], Callable[..., Any]]) -> None:
    if kind not in _hooked:
        _hooked.add(kind)
        original = getattr(kind, method)
        setattr(kind, method, functools.wraps(original)(around(original)))


def _hook_library_entries() -> None:
    """Their cached launches go past the jit function, but the first of each goes through it."""
    for kind in sys.modules["triton.runtime.jit"].KernelInterface.__subclasses__():
        if kind.__name__ == "LibEntry":
            _hook(kind, "run", _around_library_entry)


def install(module: ModuleType) -> None:
    """In a module that `sitecustomize` watches, just after it has run."""
    if module.__name__ == "triton.runtime.jit":
        _hook(module.JITFunction, "run", _around_jit)
    elif module.__name__ == "triton.runtime.interpreter":
        _hook(module.GridExecutor, "__call__", _around_interpreter)
    else:
        _hook(module.SelectedKernel, "run", _around_jit)
