"""Races ops and layers on the best device, against torch and any fused op of its vendor's."""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from autoselect import autoselect, decisions, ops
from autoselect.backends import best_device
from autoselect.core.errors import summary
from autoselect.tools.report import wording
from benchmarks.harness import DTYPES, empty_cache, hardware, interleaved, ratio
from benchmarks.speed import EAGER, OPS, operands, rms_norm


def add_and_norm(x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor) -> Any:
    total = x + residual
    return rms_norm(total, weight), total


def swiglu_of_halves(both: torch.Tensor) -> torch.Tensor:
    gate, up = both.chunk(2, -1)
    return F.silu(gate) * up


def masked_softmax(scores: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    return (scores * 0.125).masked_fill(mask, -10000.0).softmax(-1)


# Those that have a vendor's op come first, in case the time runs out.
LAYERS: dict[str, tuple[Callable[..., Any], Callable[[torch.Tensor], list[torch.Tensor]]]] = {
    "rms_norm": (rms_norm, lambda x: [x, x[0].clone()]),
    "add_and_norm": (add_and_norm, lambda x: [x, x.flip(0), x[0].clone()]),
    "swiglu": (swiglu_of_halves, lambda x: [x]),
    "masked_softmax": (masked_softmax, lambda x: [x.view(1, -1, 32, x.shape[1]), x[:32] > 1]),
}
NAMES = [*LAYERS, "gelu", *(name for name in ops.__all__ if name not in (*LAYERS, "gelu"))]


def measure(name: str, dtype: str, power: int, device: torch.device) -> str:
    given = operands(name, DTYPES[dtype], power, device)
    if name in LAYERS:
        eager, make = LAYERS[name]
        ours, given = autoselect(eager, dynamic=False), make(given[0])
    else:
        eager, ours = EAGER[name], OPS[name]
    known = len(decisions())
    ours(*given)
    calls = {"torch": functools.partial(eager, *given), "ours": functools.partial(ours, *given)}
    lines = [f"{ratio(interleaved(calls, 15, device=device.type), 'torch', 'ours')} over torch"]
    for decision in decisions()[known:]:
        lines.append(f"raced: {', '.join([*wording.winner(decision), *wording.speedup(decision)])}")
        for c in decision.candidates:
            times = f"{c.time_us} us, on the device {c.device_time_us} us" if c.time_us else ""
            lines.append(f"{c.name} {c.status}: {'; '.join(filter(None, [times, c.reason]))}")
    return "\n    ".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--names", nargs="+", default=NAMES, choices=NAMES)
    parser.add_argument("--dtypes", nargs="+", default=["bf16", "fp32"], choices=list(DTYPES))
    parser.add_argument("--power", type=int, default=24, help="the size, as 2^n")
    arguments, device = parser.parse_args(), best_device()
    print(f"Measured at 2^{arguments.power} elements, on {hardware(device)}")
    has_failed = False
    with empty_cache(), torch.no_grad():
        for dtype in arguments.dtypes:
            for name in arguments.names:
                try:
                    told = measure(name, dtype, arguments.power, device)
                except Exception as error:
                    told, has_failed = f"failed: {summary(error)}", True
                print(f"{name} {dtype}: {told}", flush=True)
    raise SystemExit(has_failed)


if __name__ == "__main__":
    main()
