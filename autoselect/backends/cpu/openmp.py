"""torch's own OpenMP runtime. A second one would have its threads spin against torch's."""

import ctypes
import functools
import os

from autoselect.core import torch_internals

_PAUSE_SOFT = 1


@functools.cache
def entry_points() -> tuple[int, ...] | None:
    """The addresses that driver.h's plan holds, or None if torch was built without OpenMP."""
    runtime = ctypes.CDLL(torch_internals.extension_file())
    names = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads")
    if not all(hasattr(runtime, name) for name in names):
        return None
    if hasattr(runtime, "omp_pause_resource_all") and not hasattr(runtime, "__kmpc_fork_call"):
        # GNU's pool does not survive a fork: the child would wait for ever on absent threads.
        os.register_at_fork(before=lambda: runtime.omp_pause_resource_all(_PAUSE_SOFT))
    return tuple(ctypes.cast(runtime[name], ctypes.c_void_p).value or 0 for name in names)
