"""The attention example, as written against selected. It needs an Ascend or NVIDIA device."""

import functools
import sys

import torch

from autoselect import configure, decisions
from autoselect.backends import best_device
from benchmarks.harness import empty_cache, hardware, interleaved, ratio
from examples.attention import attention, attention_kernel


def compare(device: torch.device, shape: tuple[int, int, int], rounds: int = 41) -> str:
    q, k, v = torch.randn(3, *shape, dtype=torch.float16, device=device)
    kernels = {"original": attention_kernel.fn, "selected": attention_kernel}
    calls = {
        name: functools.partial(attention, q, k, v, kernel, 64) for name, kernel in kernels.items()
    }
    times = interleaved(calls, rounds, device=device.type)
    gain = ratio(times, "original", "selected")
    return f"{shape}: speed over the original {gain}, {decisions()[-1].winner}"


if __name__ == "__main__":
    device = best_device()
    if device.type == "cpu":
        sys.exit("No accelerator is present, and the interpreter's times would mean nothing.")
    print(hardware(device))
    with empty_cache(), configure(budget_s=30):
        for shape in [(16, 1024, 64), (32, 4096, 128)]:
            print(compare(device, shape))
