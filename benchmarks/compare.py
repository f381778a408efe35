"""How often a timing by the benchmarks' own harness lies in the range that `compare` gave."""

import functools

import torch

from autoselect import autoselect, compare
from benchmarks.harness import empty_cache, hardware, interleaved, ratio
from benchmarks.speed import gpt2_gelu, rms_norm, swiglu
from examples.unedited import Block

REPEATS = 3


def main() -> None:
    print(hardware(torch.device("cpu")))
    cases = {
        "gelu 64x64": (gpt2_gelu, [torch.randn(64, 64)]),
        "gelu 1024x1024": (gpt2_gelu, [torch.randn(1024, 1024)]),
        "swiglu 512x512": (swiglu, list(torch.randn(2, 512, 512))),
        "rms_norm 256x1024": (rms_norm, [torch.randn(256, 1024), torch.randn(1024)]),
        "a block, 512x256": (Block(256).forward, [torch.randn(512, 256)]),
    }
    inside = []
    with empty_cache(), torch.no_grad():
        for name, (function, given) in list(cases.items()) * REPEATS:
            told = compare(function, *given).speedups["eager"]
            sides = {"eager": function, "ours": autoselect(function)}
            calls = {side: functools.partial(each, *given) for side, each in sides.items()}
            independent = ratio(interleaved(calls, 201, 5e-3), "eager", "ours").median
            inside.append(told.low <= independent <= told.high)
            print(
                f"{name:<20}compare {told.median:.2f} ({told.low:.2f} to {told.high:.2f}), "
                f"independent {independent:.2f}{'' if inside[-1] else ': outside'}"
            )
    print(f"{sum(inside)} of {len(inside)} are inside")


if __name__ == "__main__":
    main()
