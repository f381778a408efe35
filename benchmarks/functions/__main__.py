"""Times each function beside eager torch, `torch.compile` and a copy of its arguments.

`--avx2` holds all three to AVX2 on a processor that has AVX-512. `--cold` times the first call
instead, each in a process of its own whose caches are empty.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence

import torch

from autoselect import autoselect, explain
from benchmarks.functions.cases import HELD_OUT, TUNED_ON
from benchmarks.harness import empty_cache, hardware, interleaved, ratio

CASES = {function.__name__: (function, make) for function, make in (TUNED_ON | HELD_OUT).items()}
COMPILERS = {"ours": autoselect, "compile": torch.compile}
AVX2 = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "CC": f"{os.environ.get('CC', 'cc')} -mno-avx512f",
    "TORCHINDUCTOR_CPP_MARCH": "native -mno-avx512f",
}


def call_of(function: Callable[..., torch.Tensor], given: Sequence[torch.Tensor]):
    """It gives the result, and then any gradients."""
    wanted = [x for x in given if x.requires_grad]

    def call() -> list[torch.Tensor]:
        result = function(*given)
        return [result, *(torch.autograd.grad(result, wanted) if wanted else ())]

    return call


def arguments_of(name: str, device: str) -> list[torch.Tensor]:
    torch.manual_seed(0)
    return [x.detach().to(device).requires_grad_(x.requires_grad) for x in CASES[name][1]()]


def speed(name: str, device: str, rounds: int) -> float:
    """Prints a row, and gives the speed over `torch.compile`."""
    function = CASES[name][0]
    # Each has arguments of its own, since a function may write into them.
    calls = {
        rival: call_of(wrap(function), arguments_of(name, device))
        for rival, wrap in {"eager": lambda f: f, **COMPILERS}.items()
    }
    with explain() as seen:
        ours = calls["ours"]()
    for got, expected in zip(ours, calls["eager"](), strict=True):
        slack = 1e-4 * float(expected.detach().abs().max())
        torch.testing.assert_close(got, expected, rtol=1e-4, atol=slack)
    given = [x.detach() for x in arguments_of(name, device)]
    calls["copy"] = lambda: [x.clone() for x in given]
    times = interleaved(calls, rounds, batch_s=5e-3, device=device)
    cells = [str(ratio(times, rival, "ours")) for rival in ("compile", "eager")]
    cells += [str(ratio(times, "ours", "copy")), f"{statistics.median(times['ours']) * 1e6:.0f}"]
    print(f"| {name} | {' | '.join(cells)} | {len(seen.regions)} |", flush=True)
    return ratio(times, "compile", "ours").median


def first_call(name: str, rival: str, device: str) -> None:
    given = arguments_of(name, device)
    start = time.perf_counter()
    call_of(COMPILERS[rival](CASES[name][0]), given)()
    print(time.perf_counter() - start)


def cold(name: str, device: str) -> None:
    seconds = []
    for rival in COMPILERS:
        with tempfile.TemporaryDirectory() as folder:
            caches = (
                "TMPDIR",
                "AUTOSELECT_CACHE_DIR",
                "TORCHINDUCTOR_CACHE_DIR",
                "TRITON_CACHE_DIR",
            )
            empty = {cache: tempfile.mkdtemp(dir=folder) for cache in caches}
            command = [
                sys.executable,
                "-m",
                __package__,
                name,
                "--device",
                device,
                "--first",
                rival,
            ]
            seconds.append(float(subprocess.check_output(command, env=os.environ | empty)))
    print(f"| {name} | {seconds[0]:.1f} | {seconds[1]:.1f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(CASES)}")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=41)
    parser.add_argument("--avx2", action="store_true")
    parser.add_argument("--cold", action="store_true")
    parser.add_argument("--first", choices=COMPILERS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    names = options.names or list(CASES)
    if unknown := set(names) - CASES.keys():
        parser.error(f"there is no function {min(unknown)}")
    if options.avx2:  # torch reads its setting once, when it is imported.
        rest = [argument for argument in sys.argv[1:] if argument != "--avx2"]
        os.execve(sys.executable, [sys.executable, "-m", __package__, *rest], os.environ | AVX2)
    if options.first:
        first_call(names[0], options.first, options.device)
        return
    with empty_cache():
        print(
            f"{hardware(torch.device(options.device))}; {torch.backends.cpu.get_cpu_capability()}"
        )
        if options.cold:
            print("| First call, s | ours | torch.compile |")
            for name in names:
                cold(name, options.device)
            return
        print("| | Speed over torch.compile | over eager | Time over a copy's | us | regions |")
        speeds = {name: speed(name, options.device, options.rounds) for name in names}
    for title, group in (("tuned on", TUNED_ON), ("held out", HELD_OUT)):
        if own := [speeds[f.__name__] for f in group if f.__name__ in speeds]:
            mean = statistics.geometric_mean(own)
            print(f"{title}: geometric mean {mean:.2f}, least {min(own):.2f}")


if __name__ == "__main__":
    main()
