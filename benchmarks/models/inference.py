"""Prefill and decode in each mode, beside Inductor and the part that no fusing can shorten."""

import functools
import statistics
import time
from argparse import Namespace
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from autoselect import autoselect, explain, verify
from benchmarks.harness import Ratio, interleaved, ratio
from benchmarks.models import zoo

MODES: dict[str, dict[str, Any]] = {
    "whole": {},
    "blocks": {"capture": "blocks"},
    "stacked": {"compiler": "inductor"},
    "dynamic": {"dynamic": True},
}
LIBRARY_CALLS = ("linear", "addmm", "matmul", "bmm", "conv2d", "scaled_dot_product_attention")


class Floor(TorchFunctionMode):
    """Times eager's matrix products, attention and convolutions. For the CPU alone."""

    def __init__(self) -> None:
        super().__init__()
        self.seconds: list[float] = []

    def measure(self, run: Callable[[], object]) -> None:
        self.seconds.append(0.0)
        with self:
            run()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        start = time.perf_counter()
        result = func(*args, **kwargs or {})
        if getattr(func, "__name__", "").strip("_") in LIBRARY_CALLS:
            self.seconds[-1] += time.perf_counter() - start
        return result


def _row(title: str, models: dict[str, Any], run: Callable[[Any], object], rounds: int) -> Ratio:
    calls = {label: functools.partial(run, model) for label, model in models.items()}
    floor = Floor()
    if zoo.DEVICE.type == "cpu":
        calls["floor"] = functools.partial(floor.measure, calls["eager"])
    times = interleaved(calls, rounds, device=zoo.DEVICE.type)
    if floor.seconds:
        times["floor"] = floor.seconds[-rounds:]
    # These two are close, and need more rounds to be told apart.
    pair = {label: calls[label] for label in ("stacked", "inductor")}
    gain = ratio(interleaved(pair, 2 * rounds, device=zoo.DEVICE.type), "stacked", "inductor")
    with explain() as seen:
        calls["stacked"]()
    over_eager = ", ".join(f"{n} {ratio(times, n, 'eager')}" for n in times if n != "eager")
    print(
        f"  {title}: eager {statistics.median(times['eager']) * 1e3:.1f} ms; over it {over_eager}"
    )
    taken = ", ".join(region.subject for region in seen.regions) or "nothing"
    print(f"    stacked over Inductor: {gain}, having taken {taken}", flush=True)
    return gain


def _one_model(name: str, dtype: str, arguments: Namespace) -> list[Ratio]:
    eager, inputs = zoo.load(name, dtype, arguments)
    models = {mode: autoselect(zoo.twin(eager), **options) for mode, options in MODES.items()}
    checks = {mode: verify(model, **inputs) for mode, model in models.items()}
    told = [f"{m} {c.ok} ({c.max_error:.1e} of {c.limit:.1e})" for m, c in checks.items()]
    print(f"{name} {dtype}: verify {', '.join(told)}", flush=True)
    del models["dynamic"]
    models |= {"inductor": zoo.under_inductor(zoo.twin(eager)), "eager": eager}
    phases: dict[str, Callable[[Any], object]] = {"prefill": lambda model: model(**inputs)}
    if eager.can_generate():
        phases["decode"] = lambda model: zoo.generate(model, inputs)
    return [_row(phase, models, run, arguments.rounds) for phase, run in phases.items()]


@torch.no_grad()
def compare(arguments: Namespace) -> None:
    gains = [
        gain.median
        for name in arguments.names
        for dtype in arguments.dtypes
        for gain in _one_model(name, dtype, arguments)
    ]
    mean = statistics.geometric_mean(gains)
    print(f"stacked over Inductor: worst {max(gains):.3f}, geometric mean {mean:.3f}")


@torch.no_grad()
def check_explanation(arguments: Namespace) -> None:
    eager, inputs = zoo.load("distilgpt2", "bf16", arguments)
    model = autoselect(zoo.twin(eager))
    calls = {"eager": lambda: eager(**inputs), "whole": lambda: model(**inputs)}
    times = interleaved(calls, 4 * arguments.rounds, device=zoo.DEVICE.type)
    saved = [(a - b) * 1e3 for a, b in zip(times["eager"], times["whole"], strict=True)]
    low, measured, high = statistics.quantiles(saved)
    with explain() as seen:
        model(**inputs)
    estimate = seen.saved_us / 1e3
    print(
        f"explain, distilgpt2 bf16 prefill: it estimates {estimate:.1f} ms saved, and "
        f"{measured:.1f} ({low:.1f} to {high:.1f}) were measured: {estimate / measured:.2f} of it",
        flush=True,
    )
