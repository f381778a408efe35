"""Ranks on loopback, each with its own cache and a clock that favours its own winner."""

import json
import socket

import pytest
import torch

from autoselect import AutoselectWarning
from autoselect.selection.store import ranks
from autoselect.selection.store.cache import DiskCache
from autoselect.selection.store.decision import Decision
from tests.processes import finish, python, script, start
from tests.store.samples import decision

ENV = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
OPPOSED = """
    from autoselect.selection import race
    rank = int(os.environ["RANK"])
    configure(cache_dir=f"{os.environ['AUTOSELECT_CACHE_DIR']}{rank}")
    favouring = scripted.clock(["builtin", "reciprocal", "clamped_ratio", "polynomial"][rank])

    def clock(candidate, calls):
        with open(os.environ["TIMINGS"], "a") as log:
            log.write(str(rank))
        return favouring(candidate, calls)

    race.wall_clock = clock
"""


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def turns(log):
    text = log.read_text()
    return [rank for rank, before in zip(text, " " + text, strict=False) if rank != before]


@pytest.mark.slow
def test_ranks_adopt_one_decision_despite_uneven_shapes_and_a_dead_rank(tmp_path, monkeypatch):
    forking = """
    torch.set_num_threads(1)
    for rank in range(4):
        if os.fork() == 0:
            os.environ["RANK"] = str(rank)
            break
    else:
        statuses = sorted(os.waitstatus_to_exitcode(os.wait()[1]) for _ in range(4))
        sys.exit(statuses != [-9, 0, 0, 0])
    """
    code = """
    if rank == 1:  # It brings a decision of its own from before the job.
        with configure(bundles=[]):
            warm("sigmoid", "fp32", [1000], device="cpu", progress=False)
        from autoselect.selection import resolution
        resolution._in_memory.clear()
    torch.distributed.init_process_group("gloo", f"file://{sys.argv[1]}", rank=rank, world_size=4)
    torch.distributed.barrier()
    for size in [1000] + [100] * (rank != 3) + [10] * (rank == 2):
        x = torch.randn(size)
        assert torch.allclose(ops.sigmoid(x), x.sigmoid())
    with open(f"{sys.argv[1]}{rank}", "w") as file:
        json.dump({d.size: d.winner for d in decisions()}, file)
    os.kill(os.getpid(), 9) if rank == 3 else os._exit(0)
    """
    for name, value in (ENV | {"TIMINGS": str(tmp_path / "log")}).items():
        monkeypatch.setenv(name, value)
    python(tmp_path, forking + OPPOSED + code, tmp_path / "job")
    results = [json.loads((tmp_path / f"job{rank}").read_text()) for rank in range(4)]
    assert len({result["up to 1024"] for result in results}) == 1
    assert len({result["up to 128"] for result in results[:3]}) == 1
    assert results[2]["up to 16"] == "clamped_ratio"
    assert 2 <= len(turns(tmp_path / "log")) <= 4, "one rank times at a time, and each key once"


@pytest.mark.slow
def test_torchrun_splits_warming_and_every_cache_gets_all_of_it(tmp_path, cache_dir):
    together = """
    import pathlib, time
    pathlib.Path(f"{__file__}.{rank}").touch()
    while not os.path.exists(f"{__file__}.{1 - rank}"):  # Else one might finish alone.
        time.sleep(0.02)
    """
    opposed = OPPOSED.replace("{os.environ['AUTOSELECT_CACHE_DIR']}", str(cache_dir))
    command = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command += [f"--master-port={free_port()}", "-m", "autoselect", "warm", "--device", "cpu"]
    command += ["--import", script(tmp_path, opposed + together, "opposed.py")]
    command += ["--ops", "sigmoid", "--dtypes", "fp32", "--shapes", "10,100,1000,10000"]
    stdout = finish(start(command, env=ENV | {"TIMINGS": tmp_path / "log"})).stdout
    first, second = (
        {d.id: d for d in DiskCache(tmp_path / f"cache{rank}").all(Decision)} for rank in range(2)
    )
    assert len(first) == 4 and first == second
    assert 1 < len(turns(tmp_path / "log")) <= 4
    assert stdout.count("subject") == 1


def test_store_that_stalls_is_given_up_on(monkeypatch):
    import threading

    released = threading.Event()

    class Stalled:
        def compare_set(self, *_):
            released.wait(60)
            return b""

    monkeypatch.setattr(ranks, "_joined", [Stalled()])
    monkeypatch.setattr(ranks, "WAIT_S", 0.1)
    with pytest.warns(AutoselectWarning, match="decides alone"):
        assert ranks.offer(decision()) == decision()
    released.set()
    assert ranks.job_store() is None


class ParallelStore:
    """As torch_npu's: it has no `check`, and a failed swap of a missing key gives nothing."""

    def __init__(self):
        self.values = {}

    def compare_set(self, key, expected, wanted):
        if self.values.get(key, "") == expected:
            self.values[key] = wanted
        return self.values.get(key, "").encode()


@pytest.mark.parametrize("store", [ParallelStore, torch.distributed.HashStore])
def test_ranks_agree_through_a_store_that_can_only_compare_and_set(store, monkeypatch):
    monkeypatch.setattr(ranks, "_joined", [store()])
    assert ranks.adopted(decision()) is None
    assert ranks.offer(decision()) == ranks.offer(decision(winner="torch")) == decision()
    assert ranks.adopted(decision()) == decision()
    assert ranks.offer(decision(1, location="/home/jane/serve.py:3")).location == "serve.py:3"
