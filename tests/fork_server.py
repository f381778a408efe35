"""Imports torch once, and forks a child that runs each Python command line it is sent.

Nothing of autoselect is imported here, so to it every child is a new process.
"""

import gc
import json
import os
import runpy
import signal
import sys
import tempfile
from pathlib import Path

import torch


def await_request():
    """Returns only in a child. The server answers with the child's exit status."""
    for line in sys.stdin:
        if (child := os.fork()) == 0:
            return json.loads(line)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
    sys.exit()


def run(command, environment, folder, stdout, stderr, timeout_s):
    signal.alarm(timeout_s)
    for stream, path in enumerate([os.devnull, stdout, stderr]):
        os.dup2(os.open(path, os.O_RDWR | os.O_APPEND), stream)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None
    torch.seed()
    if command[0] == "-m":
        sys.argv, sys.path[0] = command[1:], folder
        runpy.run_module(command[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv, sys.path[0] = command, str(Path(command[0]).parent)
        runpy.run_path(command[0], run_name="__main__")


if __name__ == "__main__":
    gc.set_threshold(50_000)  # Importing and tracing make many objects and little garbage.
    torch.testing.assert_close(torch.ones(1), torch.ones(1))  # Its first call imports SymPy.
    gc.freeze()  # A child would otherwise search all of torch's objects as it exits.
    run(**await_request())
