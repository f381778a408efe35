"""Tells a supervising process which candidate is running, so that it can survive a crash.

The supervisor (`tools.warming.supervisor`) names a folder in the environment. Each thread
keeps a file there that holds its running candidate, and reads the list of those that were fatal.
"""

import json
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

VARIABLE = "AUTOSELECT_SUPERVISOR"
FATAL_FILE = "fatal.json"
# Once this file exists, candidates are compiled one at a time, so that a crash has one suspect.
ALONE_FILE = "alone"
RUNNING_SUFFIX = ".running"
# How the reason for a fatal candidate begins.
CRASHED, HUNG = "it crashed", "it hung"


def is_supervised() -> bool:
    return VARIABLE in os.environ


def must_run_alone() -> bool:
    return is_supervised() and Path(os.environ[VARIABLE], ALONE_FILE).exists()


def label(key_id: str, candidate: str) -> str:
    return f"{key_id} {candidate}"


def fatal_reason(key_id: str, candidate: str) -> str | None:
    if not is_supervised():
        return None
    fatal: dict[str, str] = json.loads(Path(os.environ[VARIABLE], FATAL_FILE).read_text())
    return fatal.get(label(key_id, candidate))


def was_fatal(reason: str | None) -> bool:
    return reason is not None and reason.startswith((CRASHED, HUNG))


@contextmanager
def running(key_id: str, candidate: str) -> Iterator[None]:
    if not is_supervised():
        yield
        return
    note = Path(os.environ[VARIABLE], f"{os.getpid()}-{threading.get_ident()}{RUNNING_SUFFIX}")
    note.write_text(label(key_id, candidate))
    try:
        yield
    finally:
        note.unlink(missing_ok=True)
