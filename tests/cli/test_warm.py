import json
import signal
import sys
import time

import pytest
import torch

from autoselect import autoselect, configure, decisions, ops
from autoselect.selection import watch
from autoselect.selection.store.cache import DiskCache
from autoselect.selection.store.decision import Decision, Miss
from tests.processes import cli, finish, forked_cli, script, start


def stored(cache_dir):
    return DiskCache(cache_dir).all(Decision)


@pytest.fixture
def as_worker(tmp_path, monkeypatch):
    """Runs `warm` as its own worker, which spares a second process and its import of torch."""

    def warm(*arguments, status=0):
        (tmp_path / watch.FATAL_FILE).write_text("{}")
        with monkeypatch.context() as patched:
            patched.setenv(watch.VARIABLE, str(tmp_path))
            return cli("warm", *arguments, status=status)

    return warm


def test_warm_prints_the_table_and_report_gives_the_documented_json():
    done = cli(
        "warm",
        "--ops",
        "Sigmoid",
        "--dtypes",
        "fp32",
        "--shapes",
        "[64, 64],100",
        "--device",
        "cpu",
    )
    assert "exp_ratio: NaN at x=88.75, expected 1" in done.stdout
    assert "2/2" in done.stderr
    report = json.loads(cli("report", "--format", "json").stdout)
    assert report["format"] == 1
    assert [d["shape"] for d in report["decisions"]] == [[64, 64], [100]]
    first = report["decisions"][0]
    assert {
        "subject",
        "kind",
        "device",
        "dtype",
        "winner",
        "settings",
        "speedup",
        "tolerance",
        "tuned_at",
    } < set(first)
    assert {"name", "status", "time_us", "error", "reason"} < set(first["candidates"][0])
    assert first["candidates"][0]["name"] == "torch" and first["candidates"][0]["time_us"] > 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--ops", "sigmod"], "did you mean 'sigmoid'?"),
        (["--device", "tpu"], "unknown device"),
        (["--import", "no_such_module"], "--import no_such_module"),
        (["--", "no-such-program"], "cannot run 'no-such-program'"),
        (["missing.csv"], "missing.csv: No such file"),
    ],
)
def test_bad_usage_is_one_line_and_exit_2(arguments, message, as_worker):
    done = as_worker(*arguments, status=2)
    assert message in done.stderr
    assert (done.stdout, done.stderr.count("\n")) == ("", 1)


def test_bad_last_row_stops_everything_before_any_tuning(tmp_path, cache_dir):
    (tmp_path / "w.csv").write_text("op,dtype,shape\ntanh,fp32,8\ntanh,fp32,eight\n")
    assert "w.csv, row 3" in cli("warm", tmp_path / "w.csv", status=2).stderr
    assert stored(cache_dir) == []


@pytest.mark.slow
def test_interrupted_warming_resumes(tmp_path, cache_dir, as_worker):
    code = """
        import time
        from autoselect.selection import race
        race.wall_clock = lambda e, n: time.sleep(60 * len(decisions())) or scripted.clock()(e, n)
    """
    arguments = ["--ops", "abs,relu", "--dtypes", "fp16", "--shapes", "100"]
    process = start(["-m", "autoselect", "warm", *arguments, "--import", script(tmp_path, code)])
    try:
        while process.poll() is None and not stored(cache_dir):
            time.sleep(0.1)
    finally:  # It holds the device's lock, which later tests would wait for.
        process.send_signal(signal.SIGTERM)
    finish(process, 128 + signal.SIGTERM)
    [first] = stored(cache_dir)
    as_worker(*arguments)
    assert len(stored(cache_dir)) == 2 and first in stored(cache_dir)


@pytest.mark.slow
def test_candidates_that_crash_or_hang_fail_alone(tmp_path, cache_dir):
    """The crash comes while another candidate is compiling."""
    code = """
        import ctypes, pathlib, threading, time
        from autoselect.backends import pool
        from autoselect.region.built import BuiltKernel
        from autoselect.region.tensor_subject import TensorSubject
        real_launch, real_compile = BuiltKernel.launch, TensorSubject.machine_code
        two_have_started = threading.Barrier(2)

        def compile_or_crash(subject, built, settings):
            is_culprit = built.candidate.name == "builtin"
            if threading.current_thread() is not threading.main_thread():
                two_have_started.wait()
                time.sleep(0 if is_culprit else 999)
            return ctypes.string_at(0) if is_culprit else real_compile(subject, built, settings)

        def hang(*_):
            [note] = pathlib.Path(os.environ["AUTOSELECT_SUPERVISOR"]).glob("*.running")
            os.utime(note, (time.time() - 9.5,) * 2)  # As if it had been hanging since then.
            time.sleep(999)

        def launch(built, *args):
            return hang if built.candidate.name == "exp_ln2" else real_launch(built, *args)

        BuiltKernel.launch, TensorSubject.machine_code = launch, compile_or_crash
        pool.size = lambda: 2
        scripted.install()
    """
    arguments = [
        "--ops",
        "exp2",
        "--dtypes",
        "fp32",
        "--shapes",
        "100",
        "--import",
        script(tmp_path, code),
    ]
    forked_cli("warm", *arguments, env={"AUTOSELECT_BUDGET_S": "0.1"})
    [decision] = stored(cache_dir)
    assert decision.winner == "polynomial"
    assert {c.name: c.reason for c in decision.candidates if c.status == "failed"} == {
        "builtin": "it crashed (Segmentation fault)",
        "exp_ln2": "it hung, and was stopped after 10 s",
    }


@pytest.mark.slow
def test_frozen_records_misses_and_each_way_of_warming_clears_its_own(
    tmp_path, cache_dir, as_worker
):
    x = torch.randn(40, 60)
    with configure(mode="frozen", tolerance="loose"):
        assert torch.equal(ops.div(x[:, :30], x[0, :30]), x[:, :30] / x[0, :30])
    with configure(mode="frozen"):
        autoselect(lambda x: x.tanh() * 2)(x)
    assert decisions() == [] and len(DiskCache(cache_dir).all(Miss)) == 2

    assert "autoselect warm -- COMMAND" in as_worker("--misses", "--device", "cpu").stderr
    call = "autoselect(lambda x: x.tanh() * 2)(torch.randn(40, 60))"
    program = script(tmp_path, f"scripted.install(); {call}; print(sys.argv[1:])")
    done = forked_cli(
        "warm", "--", sys.executable, program, "--ops", "$HOME;", env={"AUTOSELECT_MODE": "frozen"}
    )
    assert "['--ops', '$HOME;']" in done.stdout and "tanh(x0) * 2.0" in done.stdout
    assert DiskCache(cache_dir).all(Miss) == []
    with configure(mode="frozen", tolerance="loose"):
        ops.div(x[:, :30], x[0, :30])
    assert [d.subject for d in decisions()] == ["div"]


def test_failing_program_and_unwritable_cache_are_failed_jobs(tmp_path, monkeypatch, as_worker):
    assert "status 3" in cli("warm", "--", "sh", "-c", "exit 3", status=1).stderr
    (tmp_path / "file").touch()
    monkeypatch.setenv("AUTOSELECT_CACHE_DIR", str(tmp_path / "file"))
    assert "cannot be used" in as_worker(status=1).stderr
