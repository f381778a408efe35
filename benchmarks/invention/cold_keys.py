"""Prints the seconds that each cold key takes, with whichever autoselect is on the path."""

import functools
import json

import torch

from benchmarks.harness import DTYPES, empty_cache, seconds
from benchmarks.speed import DECORATED, OPS, operands

if __name__ == "__main__":
    device, times = torch.device("cpu"), {}
    with empty_cache():
        OPS["abs"](torch.ones(9))  # What a process pays only once.
        for name, function in {**OPS, **DECORATED}.items():
            for short, dtype in DTYPES.items():
                call = functools.partial(function, *operands(name, dtype, 20, device))
                times[f"{name} {short}"] = seconds(call)
    print(json.dumps(times))
