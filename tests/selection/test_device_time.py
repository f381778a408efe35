"""Races on a stand-in device, whose launches cost more than its kernels. The times are made up."""

import csv
import io
import json
from types import SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl
from torch.testing import assert_close

from autoselect import Op, configure, decisions, ops, verify, warm
from autoselect.backends.cpu.compiler import Compiler
from autoselect.core import budget
from autoselect.core.errors import InputError
from autoselect.runtime.op_calls import op_subject_for
from autoselect.selection import resolution, search
from autoselect.selection.selector import select
from autoselect.selection.store import bundle
from autoselect.tools import report
from autoselect.tools.warming import jobs, runner
from tests.candidates import build
from tests.catalogue import outcome
from tests.stand_ins.queued_cpu import INDEX, queued_cpu
from tests.stand_ins.timeline import EAGER_LAUNCH
from tests.store.samples import decision as made_up


@triton.jit
def divided(x):
    return tl.abs(x) / 2


@triton.jit
def multiplied(x):
    return tl.abs(x) * 0.5


def three_or_five_us(program, settings):
    return 5e-6 if any(node.op == "div" for node in program.nodes) else 3e-6


@pytest.fixture(autouse=True)
def references_read_nothing(monkeypatch):
    """They name the stand-in device only to take its time, as torch's own ops would."""
    monkeypatch.setattr("autoselect.runtime.op.may_read_elsewhere", lambda reference: False)


@pytest.fixture
def device(monkeypatch):
    return queued_cpu(monkeypatch, three_or_five_us)


def halving(device, torch_launches=1, torch_s=6e-6):
    """An op for which torch takes the host 12 us a launch."""
    timeline = device.api.timeline

    def reference(x):
        for _ in range(torch_launches):
            timeline.kernel(EAGER_LAUNCH, torch_s / torch_launches)
        return x.abs() / 2

    op = Op("halving", reference, derivative=lambda x: x.sgn() / 2)
    op.variant(divided), op.variant(multiplied)
    return op


def launches_of(device, call):
    """How many kernels of ours an eager call launches, and how many a captured one."""
    api, graph = device.api, device.api.NPUGraph()
    call()
    before = api.launches
    call()
    eager = api.launches - before
    with api.graph(graph):
        call()
    return eager, len(graph.recorded)


@pytest.mark.slow
def test_three_microsecond_form_leads_in_100_of_100_noisy_races(device):
    op, x, leaders = halving(device), torch.randn(64), []
    for seed in range(100):
        device.api.timeline.add_noise(seed, 0.15)
        decision = select(op_subject_for(op._definition.usual, [x]), budget_s=3.0)
        leaders.append((decision.winner, decision.captured_winner, decision.launch_bound))
    assert leaders == [("torch", "multiplied", True)] * 100


def test_launch_bound_kernel_runs_only_in_a_graph_and_both_times_are_reported(device):
    op, x = halving(device), torch.randn(64)
    assert launches_of(device, lambda: op(x)) == (0, 1)
    [decision] = decisions()
    times = {c.name: (round(c.time_us), c.device_time_us) for c in decision.candidates}
    assert times == {"torch": (13, 6.0), "divided": (25, 5.0), "multiplied": (25, 3.0)}

    for format in ("table", "md"):
        text = report.render([decision], format)
        assert "1.00x over torch (launch-bound)" in text and "in a graph: multiplied" in text
        assert "device: 3 us, torch 6 us" in text and "eager: 25." in text
    assert "Launch-bound: in 1 of 1" in report.render([decision], "html")
    last = list(csv.DictReader(io.StringIO(report.render([decision], "csv"))))[-1]
    assert (last["device_time_us"], last["launch_bound"]) == ("3.0", "True")


def test_kernel_that_wins_only_with_a_cold_cache_is_not_called_launch_bound(monkeypatch):
    device = queued_cpu(monkeypatch, lambda program, settings: 950e-6)
    timeline = device.api.timeline

    def reference(x):
        timeline.submit(EAGER_LAUNCH, 470e-6 if timeline.cache_is_warm else 1000e-6)
        timeline.cache_is_warm = True
        return x.abs() / 2

    op, x = Op("halving", reference), torch.randn(64)
    op.variant(multiplied)
    assert launches_of(device, lambda: op(x)) == (0, 1)
    assert not decisions()[0].launch_bound
    assert "cold cache" in outcome(decisions()[0], "multiplied").reason


def test_verify_runs_a_kernel_that_only_graphs_would(device):
    op, x = halving(device), torch.randn(64)
    assert launches_of(device, lambda: op(x)) == (0, 1)
    before = device.api.launches
    assert verify(op, x) and device.api.launches == before + 1


def test_duel_pays_for_asking_whether_a_graph_is_being_captured(device):
    def slowly():
        device.api.timeline.host += 15e-6
        return device.api.is_current_stream_capturing()

    device.is_capturing = slowly
    halving(device, torch_launches=3, torch_s=2e-6)(torch.randn(64))
    assert decisions()[0].winner == "torch"


def test_replayed_graph_computes_with_the_kernel(device):
    op, x, graph = halving(device), torch.randn(64), device.api.NPUGraph()
    op(x)
    with device.api.graph(graph):
        result = op(x)
    x.fill_(-8)
    graph.replay()
    assert_close(result, torch.full((64,), 4.0))


@pytest.mark.parametrize(
    ("torch_launches", "torch_s", "launches"),
    [(4, 12e-6, (1, 1)), (1, 80e-6, (1, 1)), (4, 2e-6, (1, 0)), (1, 2e-6, (0, 0))],
    ids=["fused", "worth its launch", "saves only launches", "slower"],
)
def test_eager_calls_follow_wall_time_and_captured_ones_device_time(
    device, torch_launches, torch_s, launches
):
    op, x = halving(device, torch_launches, torch_s), torch.randn(64)
    assert launches_of(device, lambda: op(x)) == launches
    assert not decisions()[0].launch_bound


def test_training_call_that_cannot_pay_for_its_autograd_function_runs_the_kernel_in_a_graph(device):
    op, x = halving(device, torch_launches=3, torch_s=9e-6), torch.randn(64, requires_grad=True)
    assert launches_of(device, lambda: op(x)) == (0, 1)
    assert decisions()[0].winner == "multiplied"


def test_frozen_process_serves_graphs_from_a_bundle(device, tmp_path, monkeypatch):
    op, x = halving(device), torch.randn(64)
    op(x)
    (tmp_path / "bundle.json").write_text(bundle.to_text(decisions()))
    monkeypatch.setattr(resolution, "select", lambda *_: pytest.fail("it raced"))
    with configure(mode="frozen", cache_dir=tmp_path / "new", bundles=[tmp_path / "bundle.json"]):
        assert launches_of(device, lambda: op(x)) == (0, 1)


@pytest.mark.parametrize("captured", ["missing", "ratio"])
def test_bundle_whose_second_winner_makes_no_sense_is_refused(captured, tmp_path):
    (tmp_path / "bundle.json").write_text(bundle.to_text([made_up(captured_winner=captured)]))
    with pytest.raises(InputError, match="winner"):
        bundle.read(tmp_path / "bundle.json")


@pytest.mark.parametrize("launches", [1, 30, 200])
def test_device_time_is_of_a_cold_cache_and_leaves_out_any_number_of_launches(device, launches):
    def call():
        for _ in range(launches):
            device.api.timeline.kernel(EAGER_LAUNCH, 4e-6)

    call()
    assert device.stopwatch(call) == pytest.approx(4e-6 + (launches - 1) * 2e-6)


def test_launch_settings_are_ranked_by_device_time(monkeypatch):
    device = queued_cpu(monkeypatch, lambda program, settings: (5 - settings["other"]) * 1e-6)
    device.launch_space = lambda layout: {"threads": [1], "other": [0, 2, 1]}
    halving(device)(torch.randn(64))
    assert decisions()[0].settings["other"] == 2


def test_duel_pays_for_the_checks_that_a_served_call_makes(device):
    op, x = halving(device, torch_launches=3, torch_s=9e-6), torch.randn(64)

    def can_read(tensor):
        device.api.timeline.host += 20e-6
        return True

    device.can_read = can_read
    assert launches_of(device, lambda: op(x)) == (0, 1)
    assert round(outcome(decisions()[0], "multiplied").time_us, -1) == 50


def test_cpu_decisions_have_no_device_time(kernels_win):
    ops.sigmoid(torch.randn(64))
    [stored] = json.loads(report.render(decisions(), "json"))["decisions"]
    assert stored["launch_bound"] is False
    assert {candidate["device_time_us"] for candidate in stored["candidates"]} == {None}


def test_compiling_does_not_count_against_the_budget(monkeypatch, kernels_win):
    seconds, compile_all, tried = [0.0], Compiler._build, []

    def slow(*arguments):
        seconds[0] += 60
        return compile_all(*arguments)

    def cost(point):
        tried.append(build(subject, ["builtin"]))
        return 1.0

    subject = op_subject_for(ops.abs._definition.usual, [torch.randn(64)])
    monkeypatch.setattr(Compiler, "_build", slow)
    monkeypatch.setattr(budget, "time", SimpleNamespace(monotonic=lambda: seconds[0]))
    monkeypatch.setattr(budget, "_compiling_s", 0.0)
    search.explore([range(36)], cost, budget.now() + 3, len)
    assert len(tried) == 36


def test_warm_with_no_shape_adds_a_large_one_on_a_device():
    def shapes(device, given=None):
        return [job.shape for job in jobs.combinations("tanh", "bf16", given, torch.device(device))]

    assert shapes("cpu") == [(1024, 1024)]
    assert shapes("cuda") == [(1024, 1024), (8192, 8192)]
    assert shapes("cuda", [64]) == [(64,)]


def test_warm_makes_its_device_the_current_one(device, monkeypatch):
    current = set()
    device.can_read = lambda tensor: current.add(device.api.current) is None
    monkeypatch.setattr(runner, "backend_for", lambda _: device)
    warm(halving(device), "fp32", [64], device="cpu", progress=False)
    assert (current, device.api.current) == ({INDEX}, 0)


def test_launch_that_waits_in_the_task_queue_is_not_taken_for_device_time(device):
    """The host is done at once, and the queue's own thread takes 1 ms to pass the launch on."""
    timeline = device.api.timeline
    seconds = device.stopwatch(lambda: timeline.submit(EAGER_LAUNCH, 3e-6, queue_s=1e-3))
    assert seconds == pytest.approx(3e-6)
