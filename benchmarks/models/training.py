"""A training step of distilgpt2 in bf16: its time, and the most memory that it holds."""

import copy
import json
import statistics
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from autoselect import autoselect, explain
from benchmarks.harness import interleaved, ratio
from benchmarks.models import zoo

LIBRARY_CALLS = ("aten::mm", "aten::addmm", "aten::bmm", "aten::_scaled_dot_product")


def _step(model: Any, ids: torch.Tensor) -> Callable[[], None]:
    optimiser = torch.optim.AdamW(model.train().parameters(), lr=1e-5, fused=True)

    def step() -> None:
        model(ids, labels=ids, use_cache=False).loss.backward()
        optimiser.step()
        optimiser.zero_grad()

    return step


def _peak_mib(step: Callable[[], None]) -> float:
    """Above the weights and the optimiser's state, by the allocator's own events."""
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    with tempfile.TemporaryDirectory() as folder:
        profile.export_chrome_trace(str(trace := Path(folder) / "trace.json"))
        events = json.loads(trace.read_text())["traceEvents"]
    held = peak = 0
    for event in sorted((e for e in events if e["name"] == "[memory]"), key=lambda e: e["ts"]):
        if (event["args"]["Device Type"] == 0) == (zoo.DEVICE.type == "cpu"):
            held += event["args"]["Bytes"]
            peak = max(peak, held)
    return peak / 2**20


def _floor_share(step: Callable[[], None]) -> float:
    """Of the step's time on the CPU, that of the matrix products and attention in both passes."""
    with torch.profiler.profile() as profile:
        start = time.perf_counter()
        step()
        whole_us = (time.perf_counter() - start) * 1e6
    calls = [event for event in profile.events() if event.name.startswith(LIBRARY_CALLS)]
    outermost = [event for event in calls if event.cpu_parent not in calls]
    return sum(event.cpu_time_total for event in outermost) / whole_us


def compare(arguments: Namespace) -> None:
    eager, inputs = zoo.load("distilgpt2", "bf16", arguments)
    models = {
        "whole": autoselect(copy.deepcopy(eager)),
        "stacked": autoselect(copy.deepcopy(eager), compiler="inductor"),
        "inductor": zoo.under_inductor(copy.deepcopy(eager)),
        "eager": eager,
    }
    steps = {label: _step(model, inputs["input_ids"]) for label, model in models.items()}
    times = interleaved(steps, arguments.rounds, device=zoo.DEVICE.type)
    pair = {label: steps[label] for label in ("stacked", "inductor")}
    close = interleaved(pair, 2 * arguments.rounds, device=zoo.DEVICE.type)
    with explain() as seen:
        steps["stacked"]()
    print(
        f"training distilgpt2 bf16: eager {statistics.median(times['eager']) * 1e3:.1f} ms; "
        f"stacked over Inductor {ratio(close, 'stacked', 'inductor')}, having taken "
        f"{', '.join(region.subject for region in seen.regions) or 'nothing'}"
    )
    if zoo.DEVICE.type == "cpu":
        print(f"  the floor is {_floor_share(steps['inductor']):.2f} of Inductor's step")
    for label, step in steps.items():
        over_eager, peak = ratio(times, label, "eager"), _peak_mib(step)
        print(f"  {label}: time over eager's {over_eager}, peak {peak:.0f} MiB", flush=True)
