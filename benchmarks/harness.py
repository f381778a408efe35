"""Interleaved timing for the benchmarks. Its wall clock shares no code with the race's."""

import math
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import torch

from autoselect import configure
from autoselect.backends import backend_for
from autoselect.backends.protocol import Stopwatch

Times = dict[str, list[float]]
DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


class Ratio(NamedTuple):
    """The median of the ratios within each round, and their quartiles."""

    low: float
    median: float
    high: float

    def __str__(self) -> str:
        return f"{self.median:.2f} ({self.low:.2f}-{self.high:.2f})"


def ratio(times: Times, numerator: str, denominator: str) -> Ratio:
    pairs = zip(times[numerator], times[denominator], strict=True)
    return Ratio(*statistics.quantiles([a / b for a, b in pairs], method="inclusive"))


def seconds(function: Callable[[], object], calls: int = 1, device: str = "cpu") -> float:
    synchronise = getattr(torch, device).synchronize
    synchronise()
    start = time.perf_counter()
    for _ in range(calls):
        function()
    synchronise()
    return (time.perf_counter() - start) / calls


def interleaved(
    functions: Mapping[str, Callable[[], object]],
    rounds: int = 21,
    batch_s: float = 1e-3,
    device: str = "cpu",
    pause_s: float = 0.0,
) -> Times:
    """Seconds per call in each round. Every round runs all of them, in a new order."""
    calls = {}
    for name, function in functions.items():
        seconds(function, 2, device)
        once = seconds(function, 1, device)
        # One slow first timing would give this function shorter batches than its rivals.
        once = min(seconds(function, 1, device) for _ in range(9)) if once < 0.05 else once
        calls[name] = math.ceil(batch_s / once)
    times: Times = {name: [] for name in functions}
    order, shuffle = list(functions), random.Random(0).shuffle
    for _ in range(rounds):
        shuffle(order)
        for name in order:
            if pause_s:
                time.sleep(pause_s)
            if calls[name] > 1:
                functions[name]()  # Untimed: the one before it has emptied the caches.
            times[name].append(seconds(functions[name], calls[name], device))
    return times


def on_device(
    functions: Mapping[str, Callable[[], object]], stopwatch: Stopwatch, rounds: int = 101
) -> Times:
    """Like `interleaved`, but by the device's own time for one call."""
    times: Times = {name: [] for name in functions}
    order, shuffle = list(functions), random.Random(0).shuffle
    for _ in range(rounds):
        shuffle(order)
        for name in order:
            times[name].append(stopwatch(functions[name]))
    return times


def hardware(device: torch.device) -> str:
    backend = backend_for(device)
    facts = {k: v for k, v in backend.toolchain().items() if k not in ("build", "instructions")}
    return f"{backend.model()}; " + ", ".join(f"{name} {value}" for name, value in facts.items())


@contextmanager
def empty_cache() -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder, configure(cache_dir=folder, bundles=[]):
        yield folder
