"""50 training steps of the small transformer in examples/, decorated against eager."""

import functools

import torch

from autoselect import autoselect
from autoselect.backends import best_device
from benchmarks.harness import Times, empty_cache, hardware, ratio, seconds
from examples.train import train_step, transformer


def main() -> None:
    device = best_device()
    print(hardware(device))
    models = {"eager": transformer().to(device), "autoselect": autoselect(transformer().to(device))}
    optimisers = {name: torch.optim.AdamW(m.parameters(), lr=3e-4) for name, m in models.items()}
    losses: dict[str, list[float]] = {name: [] for name in models}
    times: Times = {name: [] for name in models}

    def step(name: str, number: int) -> None:
        losses[name].append(train_step(models[name], optimisers[name], number))

    with empty_cache():
        for number in range(51):
            for name in sorted(models, reverse=number % 2 == 1):
                times[name].append(seconds(functools.partial(step, name, number), 1, device.type))
    first = {name: each.pop(0) for name, each in times.items()}
    gap = max(abs(a / b - 1) for a, b in zip(*losses.values(), strict=True))
    print(
        f"loss {losses['eager'][0]:.3f} to {losses['eager'][-1]:.3f}, relative gap up to {gap:.1e}"
    )
    print(f"time over eager's: {ratio(times, 'autoselect', 'eager')}")
    print(f"first step, not in that ratio: {first['autoselect']:.1f} s")


if __name__ == "__main__":
    main()
