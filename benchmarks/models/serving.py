"""How long a new process stalls: on its first request, and on later ones of other shapes."""

import functools
import multiprocessing
import random
import statistics
from argparse import Namespace
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch._dynamo.utils import counters

from autoselect import autoselect, configure
from autoselect.core import settings
from autoselect.tools import report
from benchmarks.harness import seconds
from benchmarks.models import zoo

REQUESTS = 30
# Dynamo gives a size of 1 a trace of its own.
WARM_UPS = ((4, 32), (1, 48))


def _set_up_and_call(cache: Path, function: Callable[..., Any], *args: Any) -> Any:
    with configure(cache_dir=cache, bundles=[]), torch.no_grad():
        return function(*args)


def _in_a_new_process(function: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_set_up_and_call, settings.current().cache_dir, function, *args).result()


def _first_generate(arguments: Namespace, capture: str | None) -> float:
    model, inputs = zoo.load("SmolLM2-135M", "bf16", arguments)
    decorate = functools.partial(autoselect, capture=capture) if capture else lambda plain: plain
    return seconds(lambda: zoo.generate(decorate(model), inputs), device=zoo.DEVICE.type)


def first_generate(arguments: Namespace) -> None:
    print("SmolLM2-135M bf16, the first generate of a process:")
    print(f"  eager {_in_a_new_process(_first_generate, arguments, None):.1f} s")
    for capture, repeats in (("blocks", 3), ("whole", 1)):
        tuning, *warm = (
            _in_a_new_process(_first_generate, arguments, capture) for _ in range(1 + repeats)
        )
        told = ", ".join(f"{each:.1f}" for each in warm)
        print(
            f"  {capture} {told} s with a warm cache, after {tuning:.1f} s to fill it", flush=True
        )


def _serve(arguments: Namespace, mode: str, compiler: str | None) -> str:
    configure(mode=mode)
    model, inputs = zoo.load("all-MiniLM-L6-v2", "fp32", arguments)
    model = autoselect(model, dynamic=True, compiler=compiler)

    def request(batch: int, length: int) -> float:
        ids = inputs["input_ids"][:1, :length].repeat(batch, 1)
        call = functools.partial(model, ids, attention_mask=torch.ones_like(ids))
        return seconds(call, device=zoo.DEVICE.type)

    for shape in WARM_UPS:
        request(*shape)
    graphs, decided = counters["stats"]["unique_graphs"], len(report.stored_decisions())
    draw = random.Random(0).randint
    shapes = [(draw(1, 16), draw(4, 200)) for _ in range(REQUESTS)]
    stalls = [(request(*shape) - request(*shape)) * 1e3 for shape in shapes]
    stored = report.stored_decisions()
    return (
        f"{counters['stats']['unique_graphs'] - graphs} traces, {len(stored) - decided} tunings, "
        f"{len(report.open_misses(stored))} misses; a new shape takes "
        f"{statistics.median(stalls):.0f} ms longer than its repeat, and at most {max(stalls):.0f}"
    )


def frozen_requests(arguments: Namespace) -> None:
    print(f"all-MiniLM-L6-v2, dynamic=True, {REQUESTS} requests after {len(WARM_UPS)}:")
    for compiler in (None, "inductor"):
        for mode in ("tune", "frozen"):
            outcome = _in_a_new_process(_serve, arguments, mode, compiler)
            print(f"  compiler={compiler}, {mode}: {outcome}", flush=True)
