"""Prints the seconds that each cold key takes, with whichever autoselect is on the path."""

import functools
import json

import torch

from autoselect import autoselect
from benchmarks.harness import DTYPES, empty_cache, seconds
from benchmarks.speed import OPS, REGIONS, operands

if __name__ == "__main__":
    device, times = torch.device("cpu"), {}
    decorated = {name: autoselect(function) for name, function in REGIONS.items()}
    with empty_cache():
        autoselect(lambda x: x.abs() * 2)(torch.ones(9))  # What a process pays only once.
        for name, function in {**OPS, **decorated}.items():
            for short, dtype in DTYPES.items():
                call = functools.partial(function, *operands(name, dtype, 20, device))
                times[f"{name} {short}"] = seconds(call)
    print(json.dumps(times))
