"""Runs warming in a worker process, and starts it again without a candidate that killed it."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from autoselect.core.errors import InputError
from autoselect.core.files import write_atomically
from autoselect.selection import watch
from autoselect.tools.report.wording import printable

MAX_RESTARTS = 50
_POLL_S = 0.2


def _hang_limit_s(budget_s: float) -> float:
    """One step of one candidate: a compile, a pass over the probes, or a timed batch."""
    return max(10.0, 40 * budget_s)


def _running(folder: Path) -> list[tuple[int, str, float]]:
    """Each candidate now running: its process, its label, and for how many seconds."""
    found = []
    for note in folder.glob(f"*{watch.RUNNING_SUFFIX}"):
        with suppress(FileNotFoundError):
            process = int(note.stem.partition("-")[0])
            found.append((process, note.read_text(), time.time() - note.stat().st_mtime))
    return found


def _wait(worker: subprocess.Popen[bytes], folder: Path, limit_s: float) -> dict[str, str]:
    """Until the worker ends. Returns the candidates that were stopped for hanging."""
    hung: dict[str, str] = {}
    while True:
        with suppress(subprocess.TimeoutExpired):
            worker.wait(_POLL_S)
            return hung
        for process, label, seconds in _running(folder):
            if seconds > limit_s and label not in hung:
                hung[label] = f"{watch.HUNG}, and was stopped after {limit_s:g} s"
                with suppress(ProcessLookupError):
                    os.kill(process, signal.SIGKILL)


def _cause(status: int) -> str:
    how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
    return f"{watch.CRASHED} ({how})"


def supervise(command: Sequence[str], environment: Mapping[str, str], budget_s: float) -> int:
    """The worker's exit status. Each start resumes, since every decision is stored at once."""
    fatal: dict[str, str] = {}
    # Being terminated must end the worker too.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    with tempfile.TemporaryDirectory(prefix="autoselect-") as name:
        folder = Path(name)
        for _ in range(MAX_RESTARTS):
            write_atomically(folder / watch.FATAL_FILE, json.dumps(fatal).encode(), durable=False)
            try:
                worker = subprocess.Popen(command, env={**environment, watch.VARIABLE: name})
            except OSError as error:
                raise InputError(f"cannot run {command[0]!r}: {error.strerror}") from None
            try:
                hung = _wait(worker, folder, _hang_limit_s(budget_s))
            finally:
                worker.terminate()
            stopped = -worker.returncode in (signal.SIGINT, signal.SIGTERM)
            running, alone = _running(folder), folder / watch.ALONE_FILE
            blamed = hung or {label: _cause(worker.returncode) for _, label, _ in running}
            if stopped or worker.returncode == 0 or not blamed.keys() - fatal.keys():
                break
            for note in folder.glob(f"*{watch.RUNNING_SUFFIX}"):
                note.unlink()
            has_many_suspects = len(running) > len({process for process, _, _ in running})
            if has_many_suspects and not hung and not alone.exists():
                alone.touch()
                continue
            fatal |= blamed
            for label, cause in blamed.items():
                candidate = printable(label.partition(" ")[2])
                print(f"autoselect: {candidate}: {cause}; going on without it", file=sys.stderr)
    return worker.returncode
