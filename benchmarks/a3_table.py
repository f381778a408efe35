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
from autoselect.core.dtypes import short_name
from autoselect.core.errors import summary
from autoselect.runtime.op_calls import op_subject_for
from autoselect.selection.recipe import Candidate, Pick
from autoselect.tools.report.terminal import table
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


def measure(
    row: Replacement, device: torch.device, power: int, rounds: int = 101
) -> list[list[str]]:
    given = operands(row.op, getattr(torch, row.dtype), power, device)
    if row.op == "normalise":
        given[1] = given[1][:, None]
    subject = op_subject_for(getattr(ops, row.op)._definition, given)
    subject.prepare()
    offered, settings = subject.search_space().listed, default_settings(subject.launch_space)

    def as_published(variant: str) -> Candidate:
        in_half = Candidate((Pick(variant, in_half=True),))
        return in_half if in_half in offered else Candidate((Pick(variant),))

    slower, *faster = subject.build(list(map(as_published, (row.slower[0], *row.faster))))
    runners = {built.candidate.name: subject.runner(built, settings) for built in (slower, *faster)}
    stopwatch = subject.device.stopwatch
    times = on_device(runners, stopwatch, rounds) if stopwatch else interleaved(runners, rounds)
    gains = []
    for built in faster:
        gain = ratio(times, slower.candidate.name, built.candidate.name)
        low, median, high = (100 * (r - 1) for r in gain)
        same = subject.machine_code(built, settings) == subject.machine_code(slower, settings)
        note = ", same program" if same else ""
        gains.append(f"{median:+.0f}% ({low:+.0f} to {high:+.0f}){note}")
    fixed = [str(row.row), row.op, short_name(row.dtype), slower.candidate.name]
    verdicts = [subject.gate(built, settings).reason or "passes" for built in faster]
    return [
        *([cell] for cell in fixed),
        [built.candidate.name for built in faster],
        [f"+{row.gain_percent}%"],
        gains,
        verdicts,
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--power", type=int, help="the size, as 2^n: 20 on a CPU, else 26")
    parser.add_argument("--rounds", type=int, default=101)
    arguments, device = parser.parse_args(), best_device()
    power = arguments.power or (20 if device.type == "cpu" else 26)
    clock = "wall time" if device.type == "cpu" else "device time"
    print(f"Measured at 2^{power} elements, by {clock}, on {hardware(device)}\n")
    rows, has_failed = [], False
    try:
        with empty_cache():
            for row in replacements():
                try:
                    rows.append(measure(row, device, power, arguments.rounds))
                except Exception as error:
                    has_failed = True
                    print(f"row {row.row} failed: {summary(error)}", flush=True)
    finally:  # An interrupted run shows the rows that it has.
        print(table(HEADINGS, rows), end="", flush=True)
    if has_failed:
        raise SystemExit(1)


if __name__ == "__main__":
    main()
