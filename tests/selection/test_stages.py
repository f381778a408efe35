"""All candidates are compiled at once, then gated, and only then timed."""

import threading

import torch

from autoselect import Op, decisions, ops
from autoselect.backends import pool
from autoselect.backends.cpu.backend import CpuKernel
from autoselect.catalogue.variant import Variant
from autoselect.region.tensor_subject import TensorSubject
from autoselect.selection import race
from tests import scripted
from tests.catalogue import outcome
from tests.processes import python


def test_candidates_compile_side_by_side_before_any_is_gated_or_timed(monkeypatch):
    events, both_started = [], threading.Barrier(2, timeout=60)

    def noting(stage, function):
        return lambda *arguments: events.append(stage) or function(*arguments)

    def compile_beside_another(kernel, *arguments):
        if threading.current_thread() is not threading.main_thread():
            events.append("compile")
            if len(events) <= 2:
                both_started.wait()
        return machine_code(kernel, *arguments)

    machine_code = CpuKernel.machine_code
    monkeypatch.setattr(pool, "size", lambda: 2)
    monkeypatch.setattr(CpuKernel, "machine_code", compile_beside_another)
    monkeypatch.setattr(TensorSubject, "gate", noting("gate", TensorSubject.gate))
    monkeypatch.setattr(race, "wall_clock", noting("time", scripted.clock()))
    ops.sigmoid(torch.ones(9, dtype=torch.bfloat16))
    count = len(decisions()[0].candidates) - 1
    assert not both_started.broken
    assert events[: count + 1] == ["compile"] * count + ["gate"]
    assert "time" in events and events[events.index("time") :].count("gate") == 1, "the winner's"


def test_candidate_that_fails_only_in_the_pool_still_races(monkeypatch, kernels_win):
    def only_on_the_callers_thread(kernel, *arguments):
        assert threading.current_thread() is threading.main_thread()
        return machine_code(kernel, *arguments)

    machine_code = CpuKernel.machine_code
    monkeypatch.setattr(CpuKernel, "machine_code", only_on_the_callers_thread)
    ops.abs(torch.ones(9, dtype=torch.bfloat16))
    assert "failed" not in {candidate.status for candidate in decisions()[0].candidates}
    assert not decisions()[0].keeps_incumbent


def test_thread_that_outlives_the_main_one_still_tunes(tmp_path):
    code = """
        import threading

        def work():
            threading.main_thread().join()
            ops.tanh(torch.ones(50_000))
            print([decision.keeps_incumbent for decision in decisions()])

        scripted.install()
        ops.tanh(torch.ones(100))
        threading.Thread(target=work).start()
    """
    done = python(tmp_path, code)
    assert (done.stdout, done.stderr) == ("[False, False]\n", "")


def test_table_that_the_reference_cannot_fill_fails_alone(kernels_win):
    def square(x):
        assert not (x.abs() > 10).any()
        return x * x

    op = Op("square", square, domain=(-10, 10))
    op._definition.add(Variant.of_formula("product", lambda x: x * x))
    op(torch.ones(2**16, dtype=torch.float16))
    [decision] = decisions()
    assert (decision.winner, outcome(decision, "lookup_table").status) == ("product", "failed")
