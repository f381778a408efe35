"""Under each fault the caller gets the right result, and what was stored is still there."""

import os
import pickle
import sqlite3
from contextlib import closing

import filelock
import pytest
import torch

from autoselect import AutoselectWarning, configure, decisions, ops
from autoselect.selection import exclusion
from autoselect.selection.store import database
from autoselect.selection.store.cache import DiskCache
from autoselect.selection.store.decision import Decision
from tests.processes import finish, obey_permissions, python, script, start
from tests.store.samples import decision

pytestmark = pytest.mark.usefixtures("kernels_win")

CALL = """
    scripted.install()
    x = torch.randn(3000)
    assert torch.allclose(ops.exp2(x), x.exp2())
"""


@pytest.fixture
def cache(cache_dir):
    cache = DiskCache(cache_dir)
    cache.put({d.id: d for d in map(decision, range(200))})
    return cache


def call():
    x = torch.randn(3000)
    torch.testing.assert_close(ops.exp2(x), x.exp2())


def survivors(cache):
    return sum(d.device.startswith("chip") for d in cache.all(Decision))


def sql(cache, statement, *values):
    with closing(sqlite3.connect(cache.folder / "cache.db", isolation_level=None)) as connection:
        return connection.execute(statement, values).fetchall()


def test_reader_finds_nothing_in_a_cache_that_another_process_is_still_making(cache):
    sql(cache, "DROP TABLE Cache")
    assert cache.all(Decision) == []


def test_sixteen_processes_on_a_new_cache_agree_without_a_warning(tmp_path, cache_dir):
    code = """
        import multiprocessing, warnings
        warnings.simplefilter("error")
        scripted.install()
        with configure(cache_dir=sys.argv[1]):  # Spares each child the imports and the compiler.
            ops.exp2(torch.randn(3000))

        def work(number):
            scripted.install(("builtin", "polynomial")[number % 2])
            x = torch.randn(3000)
            torch.testing.assert_close(ops.exp2(x), x.exp2())
            return decisions()[0].winner, decisions()[0].tuned_at

        with multiprocessing.get_context("fork").Pool(16, maxtasksperchild=1) as pool:
            print(len(set(pool.map(work, range(16), chunksize=1))))
    """
    assert python(tmp_path, code, tmp_path / "other").stdout == "1\n"
    assert len(DiskCache(cache_dir).all(Decision)) == 1
    assert cache_dir.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize(
    "sabotage",
    [
        "scripted.clock = lambda: lambda *_: os.kill(os.getpid(), 9)",
        "from autoselect.selection.store.database import Connection as C; real = C.write; "
        "C.write = lambda *args: (real(*args), os.kill(os.getpid(), 9))",
    ],
    ids=["while tuning", "inside a write"],
)
def test_kill_9_loses_nothing_and_leaves_no_lock(sabotage, cache, tmp_path):
    python(tmp_path, f"\n    {sabotage}{CALL}", status=-9)
    assert len(cache.all(Decision)) == 200
    call()
    assert len(cache.all(Decision)) == 201


def test_child_of_a_fork_can_tune_and_use_threads_and_its_writes_last(tmp_path, cache_dir):
    code = """
        scripted.install()
        x = torch.randn(2**18)
        ops.exp2(x)
        if (child := os.fork()) == 0:
            import signal; signal.alarm(120)
            torch.testing.assert_close([ops.exp2(x), ops.tanh(x)], [x.exp2(), x.tanh()])
            os._exit(0)
        ops.relu(x)
        sys.exit(os.waitpid(child, 0)[1])
    """
    python(tmp_path, code)
    assert sorted(d.subject for d in DiskCache(cache_dir).all(Decision)) == ["exp2", "relu", "tanh"]


def test_stalled_writer_delays_nobody_for_long_and_reads_go_on(cache, monkeypatch):
    monkeypatch.setattr(database, "WAIT_S", 0.2)
    with closing(sqlite3.connect(cache.folder / "cache.db", isolation_level=None)) as stalled:
        stalled.execute("BEGIN IMMEDIATE")
        with pytest.warns(AutoselectWarning, match="another process has held it") as caught:
            call()
        assert len(caught) == 1
        assert survivors(cache) == 200
    assert decisions()[0].winner != "torch"


def test_stalled_tuner_makes_others_run_torch_and_store_nothing(cache, monkeypatch):
    monkeypatch.setattr(exclusion, "WAIT_S", 0.2)
    monkeypatch.setattr(ops.exp2._dispatcher, "_retry_at", 0.0)
    lock = filelock.FileLock(f"{os.environ['TMPDIR']}/autoselect-{os.getuid()}/cpu.lock")
    with lock, pytest.warns(AutoselectWarning, match="another process kept the device"):
        call()
    assert len(cache.all(Decision)) == 200


@pytest.mark.parametrize(
    ("damage", "at_least"),
    [
        (lambda data: data[: len(data) * 3 // 4], 60),
        (lambda data: b"garbage!" * 20 + data[160:], 200),
        (lambda data: os.urandom(len(data)), 0),
    ],
    ids=["truncated", "garbage header", "all garbage"],
)
def test_damaged_database_is_set_aside_and_what_it_still_holds_is_recovered(
    damage, at_least, cache
):
    file = cache.folder / "cache.db"
    damaged = damage(file.read_bytes())
    file.write_bytes(damaged)
    with pytest.warns(AutoselectWarning, match="was damaged") as caught:
        call()
    assert len(caught) == 1
    assert survivors(cache) >= at_least
    assert survivors(cache) == len(dict(database._sealed_records(damaged)))
    assert damaged in [kept.read_bytes() for kept in cache.folder.glob("cache.db.damaged-*")]
    assert decisions()[0] in cache.all(Decision)


def test_flipped_byte_costs_only_its_own_record(cache):
    sql(cache, "UPDATE Cache SET value = replace(value, '4.0', '9.0') WHERE rowid = 1")
    with pytest.warns(AutoselectWarning, match="a damaged record"):
        assert [d.speedup for d in cache.all(Decision)] == [4.0] * 199


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_pickled_row_is_never_loaded_and_a_named_file_is_never_deleted(cache, tmp_path):
    victim, trap = tmp_path / "victim", tmp_path / "sprung"
    victim.write_text("mine")
    sql(cache, "UPDATE Cache SET mode = 4, value = ? WHERE rowid = 1", pickle.dumps(Trap(trap)))
    sql(cache, "UPDATE Cache SET raw = 0, key = ? WHERE rowid = 2", pickle.dumps(Trap(trap)))
    sql(cache, "UPDATE Cache SET filename = ? WHERE rowid = 3", str(victim))
    with pytest.warns(AutoselectWarning, match="a damaged record"):
        assert survivors(cache) == 198
    call()
    cache.clear()
    assert victim.exists() and not trap.exists()


@pytest.mark.parametrize(
    "damage", [lambda data: data[: len(data) // 2], lambda data: b"junk"], ids=["half", "junk"]
)
def test_damaged_compiled_kernel_is_built_again_without_timing(damage, cache, tmp_path):
    call()
    for kernel in (cache.folder / "kernels").iterdir():
        damaged = damage(kernel.read_bytes())
        kernel.unlink()
        kernel.write_bytes(damaged)
    code = CALL.replace("install", "forbid_timing") + "    print(decisions()[0].winner)"
    assert python(tmp_path, code).stdout.strip() == decisions()[0].winner != "torch"


@pytest.mark.slow
def test_read_only_folder_gives_one_warning(cache, tmp_path):
    for path in (*cache.folder.iterdir(), cache.folder):
        path.chmod(0o500)
    stderr = python(tmp_path, CALL, preexec_fn=obey_permissions).stderr
    cache.folder.chmod(0o700)
    assert stderr.count("AutoselectWarning: ") == 1
    assert len(cache.all(Decision)) == 200


@pytest.mark.slow
def test_full_disk_gives_one_warning(cache, tmp_path):
    """A limit of 0 on file size makes every write fail, as a full disk does."""
    code = """
        import resource
        scripted.install()
        x = torch.randn(3000)
        with configure(cache_dir=sys.argv[1]):
            ops.exp2(x)
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
        torch.testing.assert_close(ops.exp2(x), x.exp2())
        print(decisions()[0].winner)
    """
    # Its output goes to pipes, which that limit leaves alone.
    done = finish(start([script(tmp_path, code), tmp_path / "other"]))
    assert done.stderr.count("AutoselectWarning: ") == 1
    assert done.stdout.strip() != "torch"
    assert len(cache.all(Decision)) == 200


def test_cache_folder_that_is_a_file_or_has_odd_characters(tmp_path, monkeypatch):
    (tmp_path / "file").write_text("mine")
    with (
        configure(cache_dir=tmp_path / "file"),
        pytest.warns(AutoselectWarning, match="cannot be used"),
    ):
        call()
    odd = DiskCache(tmp_path / "a $HOME 'b' é")
    with configure(cache_dir=odd.folder):
        call()
    assert len(odd.all(Decision)) == 1
    assert sorted(path.name for path in tmp_path.iterdir()) == [odd.folder.name, "file"]
