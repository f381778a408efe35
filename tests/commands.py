"""Running a command in this process, which spares the seconds that Python takes to start."""

import io
import runpy
import subprocess
import sys
import warnings
from contextlib import redirect_stderr, redirect_stdout
from unittest import mock

import pytest

from autoselect.tools.cli import main


def cli(*arguments, status=0):
    stdout, stderr = io.StringIO(), io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["autoselect", *map(str, arguments)]),
        mock.patch.object(warnings, "formatwarning"),
        redirect_stdout(stdout),
        redirect_stderr(stderr),
        pytest.raises(SystemExit) as ended,
    ):
        main()
    done = subprocess.CompletedProcess(arguments, status, stdout.getvalue(), stderr.getvalue())
    assert ended.value.code == status, f"exit {ended.value.code}\n{done.stdout}\n{done.stderr}"
    return done


def printed_by(script, *arguments):
    argv = [str(word) for word in (script, *arguments)]
    with mock.patch.object(sys, "argv", argv), redirect_stdout(io.StringIO()) as stdout:
        runpy.run_path(argv[0], run_name="__main__")
    return stdout.getvalue()
