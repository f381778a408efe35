"""Compares two files' `attention` on hard inputs: on a GPU, or else in the interpreter."""

import functools
import runpy
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from autoselect.backends import backend_for
from autoselect.precision.agreement import judge_written
from benchmarks.harness import hardware, on_device, ratio

KINDS = ("plain", "soft cap", "sigmoid")
TILE = {"D": 64, "BM": 128, "BN": 64}
SCALE, CAP = 0.125, 50.0


def cases() -> Iterator[tuple[str, torch.Tensor, float]]:
    """A mask is one more feature, whose product with 1 is the lowest number."""
    generator, lowest = torch.Generator().manual_seed(0), torch.finfo(torch.bfloat16).min
    noise = torch.randn(3, 1, 128, TILE["D"], generator=generator)
    yield "ordinary", noise, SCALE
    yield "large scores", noise * 6, SCALE
    yield "negative scale", noise, -SCALE
    for name, masked in (("finfo.min mask", slice(0, 70)), ("fully masked rows", slice(None))):
        for scale in (1.0, -1.0):
            q, k, _ = tensors = noise * 0.4
            q[..., 0], k[..., 0] = 0, 0
            q[0, ::3, 0], k[0, masked, 0] = 1, lowest * scale
            yield f"{name}, scale {scale:g}", tensors, scale


def run(kernel: Any, tensors: torch.Tensor, scale: float, kind: int) -> torch.Tensor:
    q, k, v = tensors
    out, (heads, length, _) = torch.empty_like(q), q.shape
    options = {"num_warps": 8} if q.is_cuda else {}
    grid = (length // TILE["BM"], heads)
    kernel[grid](q, k, v, out, scale, CAP, length, **TILE, KIND=kind, **options)
    return out


def compare(before: Any, after: Any, device: str) -> bool:
    holds = True
    for kind, name in enumerate(KINDS):
        errors = {}
        for case, tensors, scale in cases():
            given = tensors.to(device, torch.bfloat16)
            old, new = (run(kernel, given, scale, kind).cpu() for kernel in (before, after))
            verdict = judge_written("O", [(new, old)], "default", spread=0)
            holds &= verdict.passed and bool(old.isfinite().all())
            errors[case] = np.inf if verdict.error is None else verdict.error
        worst = max(errors, key=errors.__getitem__)
        print(f"{name}: at worst {errors[worst]:.2f} of the tolerance, with {worst}")
    return holds


def time_on_the_gpu(before: Any, after: Any) -> None:
    device = torch.device("cuda")
    stopwatch = backend_for(device).stopwatch
    assert stopwatch
    tensors = torch.randn(3, 32, 4096, TILE["D"], device=device, dtype=torch.bfloat16)
    print(hardware(device))
    for kind, name in enumerate(KINDS):
        kernels = {"before": before, "after": after}
        calls = {n: functools.partial(run, k, tensors, SCALE, kind) for n, k in kernels.items()}
        print(f"{name}: speed over as written {ratio(on_device(calls, stopwatch), *kernels)}")


if __name__ == "__main__":
    pair = [runpy.run_path(path)["attention"] for path in sys.argv[1:]]
    has_gpu = torch.cuda.is_available()
    if not has_gpu:
        from benchmarks.invention.ptx import stand_in_for_sm_90

        stand_in_for_sm_90()
    print(f"Values, {'on the GPU' if has_gpu else 'interpreted with PTX at its error bounds'}:")
    with np.errstate(all="ignore"):
        are_right = compare(*pair, "cuda" if has_gpu else "cpu")
    if has_gpu:
        time_on_the_gpu(*pair)
    sys.exit(not are_right)
