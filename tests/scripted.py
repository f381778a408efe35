"""Scripted clocks, so that no test depends on how fast anything really is."""

import re

from autoselect.selection import race


def clock(*favoured):
    """Names that contain more of `favoured` are faster. Otherwise the incumbent is slowest.

    "derived" and "fitted" stand for every form of that origin.
    """

    def seconds(candidate, calls):
        is_incumbent = candidate.name in ("torch", "original", "inductor", "aot_eager", "recording")
        parts = candidate.name.replace(", ", "=").split("=")
        origins = [part.partition("_")[0] for part in parts if re.match("derived_|fitted_", part)]
        matches = sum(part in favoured for part in (*parts, *origins))
        return calls * (8e-3 if is_incumbent else 4e-3) / 8**matches

    return seconds


def install(*favoured):
    race.wall_clock = race.device_clock = clock(*favoured)


def forbid_timing():
    def refuse(candidate, calls):
        raise SystemExit(f"{candidate.name} was timed")

    race.wall_clock = race.device_clock = refuse
