"""What autoselect itself costs: importing, a warm call, a cold key, and a large cache."""

import dataclasses
import functools
import os
import statistics
import subprocess
import sys
from pathlib import Path

import torch

from autoselect import configure, decisions, export_report, ops
from autoselect.backends import best_device
from autoselect.selection.store.cache import DiskCache
from benchmarks.harness import DTYPES, empty_cache, hardware, interleaved, ratio, seconds
from benchmarks.speed import EAGER, OPS, operands

DEVICE = best_device()


def in_new_process(before: str, timed: str) -> float:
    code = f"import time, torch; {before}; t = time.time(); {timed}; print(time.time() - t)"
    # An installed package has its bytecode cached, so a checkout must be allowed to as well.
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}
    return float(subprocess.check_output([sys.executable, "-c", code], env=environment))


def spread(values: list[float]) -> str:
    return f"median {statistics.median(values):.3g}, largest {max(values):.3g}"


def start_up() -> None:
    for statement in ("import autoselect", "from autoselect import autoselect, ops"):
        times = [in_new_process("pass", statement) * 1e3 for _ in range(6)][1:]
        print(f"{statement}, ms: {spread(times)}")
    cold, warm = [], []
    for _ in range(5):
        with empty_cache() as folder:
            before = f"from autoselect import configure, ops; configure(cache_dir={folder!r})"
            call = f"ops.tanh(torch.ones(1024, 1024, device={DEVICE.type!r}))"
            cold.append(in_new_process(before, call))
            warm.append(in_new_process(before, call))
    print(f"first call of a process, with Triton's import, s: cold {spread(cold)}")
    print(f"the same from the cache, s: {spread(warm)}")


def calls() -> None:
    cold, further, small = [], [], {}
    with empty_cache():
        for name in OPS:
            for dtype in DTYPES.values():
                for power, times in ((20, cold), (18, further)):
                    call = functools.partial(OPS[name], *operands(name, dtype, power, DEVICE))
                    times.append(seconds(call, 1, DEVICE.type))
            given = operands(name, torch.float32, 4, DEVICE)
            pair = {"ours": OPS[name], "torch": EAGER[name]}
            bound = {label: functools.partial(function, *given) for label, function in pair.items()}
            small[name] = ratio(interleaved(bound, 41, device=DEVICE.type), "ours", "torch").median
    print(f"cold key at 2^20, s: {spread(cold)}")
    print(f"a further shape, s: {spread(further)}")
    print(f"warm call on 16 elements, over torch's: {spread(list(small.values()))}", end=" ")
    print(f"({max(small, key=small.__getitem__)})")


def large_cache() -> None:
    x = torch.ones(1000, device=DEVICE)
    with empty_cache() as small, empty_cache() as large:
        for folder in (small, large):
            with configure(cache_dir=folder):
                ops.tanh(x)
        model, cache = decisions()[-1], DiskCache(Path(large))
        for start, count in ((1, 5_000), (5_000, 50_000)):
            cache.put(
                {(d := dataclasses.replace(model, size=str(n))).id: d for n in range(start, count)}
            )
            took = seconds(lambda: export_report(Path(large, "report.txt")))
            print(f"report of {count:,} decisions: {took:.1f} s")
        before = "import autoselect.variants.tanh; from autoselect import configure, ops; "
        before += "configure(cache_dir={!r})"
        call = f"ops.tanh(torch.ones(1000, device={DEVICE.type!r}))"
        pairs = [
            [in_new_process(before.format(f), call) * 1e3 for f in (small, large)] for _ in range(5)
        ]
        few, many = (statistics.median(column) for column in zip(*pairs, strict=True))
        print(f"first call with 1 stored decision: {few:.0f} ms; with 50,000: {many:.0f} ms")


if __name__ == "__main__":
    print(hardware(DEVICE))
    start_up()
    calls()
    large_cache()
