"""`run` leaves a program as Python would run it, and the user's files as they are."""

import signal
from pathlib import Path

import pytest

from tests import commands, processes
from tests.recording.programs import RECORD, recorded, run, write

TELLS = """
import sys, __main__
print(sys.argv, sys.path, __name__, __main__.__file__, {"triton", "autoselect"} & {*sys.modules})
print("warned", file=sys.stderr)
1 / 0
"""
EMPTY = '{"format": 1, "recorded_kernels": []}'


@pytest.mark.parametrize("program", [["program.py"], ["-m", "program"]])
def test_program_sees_and_shows_what_it_does_under_python(program):
    write(TELLS, head="")
    words = [*program, "--help", "--", "--record", "-m", "x"]
    plain, ours = processes.run(words, status=1, env={}), run(*words, status=1)
    assert ours.stdout == plain.stdout and "set()" in ours.stdout
    [line] = ours.stderr.removeprefix(plain.stderr).splitlines()
    assert "recorded no launch" in line and "TRITON_INTERPRET=1" in line and recorded() == []


def test_installations_own_sitecustomize_still_runs_and_the_file_keeps_its_mode(
    tmp_path, monkeypatch
):
    Path("sitecustomize.py").write_text("STATUS = 7")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    write("import sys; sys.exit(sys.modules['sitecustomize'].STATUS)", head="")
    Path("launches.json").write_text(EMPTY)
    Path("launches.json").chmod(0o600)
    commands.cli(*RECORD, "program.py", status=7)
    assert Path("launches.json").read_text() != EMPTY
    assert Path("launches.json").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["program.py", "program.py"], "is being read"),
        (["program.py", "-m", "program"], "not a record of ours"),
        (["bundle.json", "program.py"], "not a record of ours"),
        (["absent/launches.json", "program.py"], "its folder is missing"),
        ([".", "program.py"], "it is a folder"),
        (["launches.json", "absent.py"], "no such script"),
        (["launches.json"], "name the program"),
        (["launches.json", "-m"], "name the program"),
    ],
)
def test_bad_command_is_refused_before_the_program_runs(words, cause):
    write("open('ran', 'w')", head="")
    Path("bundle.json").write_text('{"format": 1, "decisions": []}')
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert cause in commands.cli("run", "--record", *words, status=2).stderr
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_file_that_the_program_itself_writes_there_is_kept():
    write("open('launches.json', 'w').write('results')", head="")
    assert "left as it is" in commands.cli(*RECORD, "program.py", status=1).stderr
    assert Path("launches.json").read_text() == "results"


@pytest.mark.slow
@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM])
def test_interrupted_program_is_recorded_and_ends_the_command_by_its_signal(sent):
    write("k[(1,)](x, 1); print('ready', flush=True); import time; time.sleep(100)")
    # A shell's background job ignores SIGINT, and its children would inherit that.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    process = processes.start(["-m", "autoselect", *RECORD, "program.py"])
    signal.signal(signal.SIGINT, inherited)
    assert process.stdout.readline() == "ready\n"
    process.send_signal(sent)
    done = processes.finish(process, -sent)
    assert done.stderr.count("KeyboardInterrupt") == (sent == signal.SIGINT)
    assert [kernel["calls"] for kernel in recorded()] == [1]
