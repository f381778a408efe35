"""Running Python and the command line in processes of their own."""

import ctypes
import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[1]
PRELUDE = (
    "import json, os, sys, torch\n"
    "from autoselect import Op, autoselect, configure, decisions, ops, warm\n"
    "from tests import scripted\n"
)
_PR_CAPBSET_DROP, _CAP_DAC_OVERRIDE = 24, 1


def obey_permissions():
    """As a `preexec_fn`: root would otherwise write into read-only folders."""
    ctypes.CDLL(None).prctl(_PR_CAPBSET_DROP, _CAP_DAC_OVERRIDE, 0, 0, 0)


def start(command, env=None, **options):
    environment = {**os.environ, "PYTHONPATH": str(ROOT), **(env or {})}
    return subprocess.Popen(
        [sys.executable, *map(str, command)],
        env={name: str(value) for name, value in environment.items() if value is not None},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        **options,
    )


def finish(process, status=0, timeout=600):
    try:
        stdout, stderr = process.communicate(timeout=timeout)
    finally:
        process.kill()
    assert process.returncode == status, f"exit {process.returncode}\n{stdout}\n{stderr}"
    return subprocess.CompletedProcess(process.args, status, stdout, stderr)


def last_line(done):
    """Gloo greets on stdout in torch 2.10."""
    return done.stdout.splitlines()[-1]


def script(folder, code, name="program.py"):
    """Triton needs a function's source to be in a file."""
    path = folder / name
    path.write_text(PRELUDE + textwrap.dedent(code))
    return path


def python(folder, code, *arguments, status=0, **options):
    return finish(start([script(folder, code), *arguments], **options), status)


def cli(*arguments, status=0, **options):
    return finish(start(["-m", "autoselect", *arguments], **options), status)
