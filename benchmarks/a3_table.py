"""Re-measures the 24 replacements published for the Atlas A3, on whatever device is present.

A gain is t_slower / t_faster - 1, of each of the faster side's alternatives over the slower
side's first. Half types compute in their own dtype where the backend can, as the rows are written.
On an NPU or a GPU the times are the device's own, with a cold cache: a launch would hide them.
"""

import argparse

import torch

from autoselect import ops
from autoselect.backends import best_device
from autoselect.backends.protocol import default_settings
from autoselect.catalogue.published import Replacement, replacements
from autoselect.catalogue.subject import IN_HALF
from autoselect.dtypes import short_name
from autoselect.report.terminal import table
from benchmarks.harness import empty_cache, hardware, interleaved, on_device, ratio
from benchmarks.speed import operands

HEADINGS = (
    "row",
    "op",
    "dtype",
    "slower",
    "faster",
    "published (A3)",
    "measured here",
    "the gate, on the faster",
)


def measure(row: Replacement, device: torch.device, power: int) -> list[list[str]]:
    given = operands(row.op, getattr(torch, row.dtype), power, device)
    if row.op == "normalise":
        given[1] = given[1][:, None]
    subject = getattr(ops, row.op)._dispatcher.subject_for(given)
    subject.prepare()
    offered, settings = subject.formulations().names(), default_settings(subject.launch_space)
    slower, *faster = subject.build(
        [n + IN_HALF if n + IN_HALF in offered else n for n in (row.slower[0], *row.faster)]
    )
    runners = {built.name: built.runner(settings) for built in (slower, *faster)}
    times = on_device(runners, subject.stopwatch) if subject.stopwatch else interleaved(runners, 41)
    gains = []
    for built in faster:
        low, median, high = (100 * (r - 1) for r in ratio(times, slower.name, built.name))
        same = built.machine_code(settings) == slower.machine_code(settings)
        note = ", same program" if same else ""
        gains.append(f"{median:+.0f}% ({low:+.0f} to {high:+.0f}){note}")
    fixed = [str(row.row), row.op, short_name(row.dtype), slower.name]
    verdicts = [built.gate(settings).reason or "passes" for built in faster]
    return [
        *([cell] for cell in fixed),
        [b.name for b in faster],
        [f"+{row.gain_percent}%"],
        gains,
        verdicts,
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--power", type=int, help="the size, as 2^n: 20 on a CPU, else 26")
    device = best_device()
    power = parser.parse_args().power or (20 if device.type == "cpu" else 26)
    clock = "wall time" if device.type == "cpu" else "device time"
    print(f"Measured at 2^{power} elements, by {clock}, on {hardware(device)}\n")
    with empty_cache():
        print(table(HEADINGS, [measure(row, device, power) for row in replacements()]), end="")


if __name__ == "__main__":
    main()
