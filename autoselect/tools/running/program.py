"""Runs a program in a Python of its own, so that nothing of ours shows in it."""

import ctypes
import os
import resource
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

_STARTUP = Path(__file__).with_name("startup")
_PASSED_ON = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT}
_PASSED_ON |= {signal.SIGUSR1, signal.SIGUSR2}
_POLL_S = 0.2
_PR_SET_PDEATHSIG, _SI_KERNEL = 1, 0x80


@contextmanager
def signals_held() -> Iterator[None]:
    """They are the program's. Any that come after its end are dropped, so our work is finished."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {*_PASSED_ON, signal.SIGCHLD})
    try:
        yield
    finally:
        while signal.sigtimedwait(_PASSED_ON, 0):
            pass
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def run(arguments: Sequence[str], variables: Mapping[str, str]) -> int:
    """The status of `python ARGUMENTS`, or minus its signal. Call it with the signals held."""
    path = os.pathsep.join(filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")]))
    awaited, prctl = {*_PASSED_ON, signal.SIGCHLD}, ctypes.CDLL(None).prctl

    def prepare() -> None:
        prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # Killing the command kills the program.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, awaited)

    process = subprocess.Popen(
        [sys.executable, *arguments],
        env={**os.environ, **variables, "PYTHONPATH": path},
        close_fds=False,
        preexec_fn=prepare,
    )
    while process.poll() is None:
        received = signal.sigtimedwait(awaited, _POLL_S)
        if received and received.si_signo in _PASSED_ON:
            # A key at the terminal signals the program too.
            is_a_key = received.si_code == _SI_KERNEL and received.si_signo != signal.SIGHUP
            if not is_a_key:
                process.send_signal(received.si_signo)
    return process.returncode


def end_like(status: int) -> NoReturn:
    """By the program's own signal if it had one, since a shell stops a loop only on that."""
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Its core file is the one to keep.
        with suppress(OSError):  # SIGKILL has no handler to reset.
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    sys.exit(status if status >= 0 else 128 - status)
