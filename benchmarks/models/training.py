"""A training step of distilgpt2 in bf16: its time, and the most memory that it holds."""

import copy
import json
import tempfile
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from autoselect import autoselect
from benchmarks.harness import interleaved, ratio
from benchmarks.models import zoo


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
    print(f"training distilgpt2 bf16: stacked over Inductor {ratio(times, 'stacked', 'inductor')}")
    for label, step in steps.items():
        over_eager, peak = ratio(times, label, "eager"), _peak_mib(step)
        print(f"  {label}: time over eager's {over_eager}, peak {peak:.0f} MiB", flush=True)
