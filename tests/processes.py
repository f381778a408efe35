"""Running Python and the command line in processes of their own."""

import ctypes
import functools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import textwrap
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).parents[1]
PRELUDE = (
    "import json, os, sys, torch\n"
    "from autoselect import Op, autoselect, configure, decisions, ops, warm\n"
    "from tests import scripted\n"
)
TIMEOUT_S = 600
_BEFORE_ANY_TEST = dict(os.environ)
_PR_CAPBSET_DROP, _CAP_DAC_OVERRIDE = 24, 1


def obey_permissions():
    """As a `preexec_fn`: root would otherwise write into read-only folders."""
    ctypes.CDLL(None).prctl(_PR_CAPBSET_DROP, _CAP_DAC_OVERRIDE, 0, 0, 0)


@functools.cache
def _remembering_cc():
    """The variables that put it in the place of cc."""
    if not (real := os.environ.get("REAL_CC") or shutil.which("cc")):
        return {}
    folder = Path(os.environ["TESTS_SHARED_FOLDER"], "cc")
    folder.mkdir(exist_ok=True)
    with suppress(FileExistsError):
        (folder / "cc").symlink_to(ROOT / "tests" / "remembering_cc.sh")
    path = f"{folder}{os.pathsep}{os.environ['PATH']}"
    return {"PATH": path, "REAL_CC": real, "BUILT_LIBRARIES": str(folder)}


def _environment():
    return {**os.environ, "PYTHONPATH": str(ROOT), **_remembering_cc()}


def start(command, env=None, **options):
    environment = _environment() | (env or {})
    return subprocess.Popen(
        [sys.executable, *map(str, command)],
        env={name: str(value) for name, value in environment.items() if value is not None},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        **options,
    )


def finish(process, status=0, timeout=TIMEOUT_S):
    try:
        stdout, stderr = process.communicate(timeout=timeout)
    finally:
        process.kill()
    assert process.returncode == status, f"exit {process.returncode}\n{stdout}\n{stderr}"
    return subprocess.CompletedProcess(process.args, status, stdout, stderr)


@functools.cache
def _fork_server():
    """It ends with this process, which holds its input."""
    env = dict.fromkeys(os.environ) | _BEFORE_ANY_TEST | {"PYTHONPATH": ROOT}
    return start([ROOT / "tests" / "fork_server.py"], env, stdin=subprocess.PIPE)


def forked(command, status=0, env=None):
    """`env` comes too late for what Python and torch read as they start."""
    server = _fork_server()
    with tempfile.NamedTemporaryFile("r") as out, tempfile.NamedTemporaryFile("r") as err:
        request = {"command": list(map(str, command)), "folder": str(Path.cwd())}
        request |= {"environment": _environment() | (env or {}), "timeout_s": TIMEOUT_S}
        request |= {"stdout": out.name, "stderr": err.name}
        print(json.dumps(request), file=server.stdin, flush=True)
        returned, stdout, stderr = int(server.stdout.readline()), out.read(), err.read()
    assert returned == status, f"exit {returned}\n{stdout}\n{stderr}"
    return subprocess.CompletedProcess(command, status, stdout, stderr)


def run(command, status=0, **options):
    """With no options it is forked from a process that has torch loaded, which saves seconds."""
    return finish(start(command, **options), status) if options else forked(command, status)


def last_line(done):
    """Gloo greets on stdout in torch 2.10."""
    return done.stdout.splitlines()[-1]


def script(folder, code, name="program.py"):
    """Triton needs a function's source to be in a file."""
    path = folder / name
    path.write_text(PRELUDE + textwrap.dedent(code))
    return path


def python(folder, code, *arguments, status=0, **options):
    return run([script(folder, code), *arguments], status, **options)


def forked_cli(*arguments, status=0, env=None):
    return forked(["-m", "autoselect", *arguments], status, env)


def cli(*arguments, status=0, **options):
    return run(["-m", "autoselect", *arguments], status, **options)
