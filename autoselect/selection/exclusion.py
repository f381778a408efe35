"""Keeps threads and processes from timing on one device at once."""

import os
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from autoselect.core.errors import PostponedError
from autoselect.core.files import private_folder
from autoselect.selection import watch

WAIT_S = 15.0
# Offline warming has nobody waiting for an answer.
SUPERVISED_WAIT_S = 600.0

one_thread = threading.RLock()
_held: list[int] = []


def _after_fork() -> None:
    global one_thread
    one_thread = threading.RLock()  # Its holder does not exist in the child.


os.register_at_fork(after_in_child=_after_fork)


@contextmanager
def one_process(device_identity: str) -> Iterator[None]:
    """The lock is outside the cache, since processes with separate caches still share a device."""
    import filelock

    if os.getpid() in _held:  # Tuning a subject may call ops that are themselves cold.
        yield
        return
    folder = Path(tempfile.gettempdir(), f"autoselect-{os.getuid()}")
    wait_s = SUPERVISED_WAIT_S if watch.is_supervised() else WAIT_S
    lock = filelock.FileLock(folder / f"{device_identity}.lock", timeout=wait_s)
    try:
        private_folder(folder)
        lock.acquire(poll_interval=0.02)
    except filelock.Timeout:
        raise PostponedError(f"another process kept the device for {wait_s:g} s") from None
    except OSError:
        pass  # With nowhere to put a lock, a noisier race is better than none.
    _held.append(os.getpid())
    try:
        yield
    finally:
        _held.pop()
        lock.release()
