"""A forked child has only the thread that forked. What the others had begun is never finished."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from autoselect.core import torch_internals
from autoselect.core.errors import warn_once
from autoselect.runtime import call_counts, reasons

_preparing_threads: list[int] = []
_is_stranded = False


@contextmanager
def preparing() -> Iterator[None]:
    """Around tracing and tuning, which import large packages when they first run."""
    _preparing_threads.append(thread := threading.get_ident())
    try:
        with call_counts.preparing():
            yield
    finally:
        _preparing_threads.remove(thread)


def _is_half_imported(module: object) -> bool:
    specification = vars(module).get("__spec__") if hasattr(module, "__dict__") else None
    return getattr(specification, "_initializing", False)


def _after_fork() -> None:
    global _is_stranded
    own = [thread for thread in _preparing_threads if thread == threading.get_ident()]
    has_lost_a_thread = own != _preparing_threads
    _preparing_threads[:] = own
    if has_lost_a_thread and any(map(_is_half_imported, list(sys.modules.values()))):
        _is_stranded = True
    if torch_internals.is_another_thread_tracing():
        _is_stranded = True


os.register_at_fork(after_in_child=_after_fork)


def is_stranded() -> bool:
    """Whether tracing or tuning could wait for ever for a lock of a thread that is gone."""
    if _is_stranded:
        warn_once("fork", f"new kinds of call run unchanged, because {reasons.STRANDED}")
    return _is_stranded
