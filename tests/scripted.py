"""Scripted clocks, so that no test depends on how fast anything really is."""

from autoselect.selection import race


def clock(*favoured):
    """Names that contain more of `favoured` are faster. Otherwise the incumbent is slowest."""

    def seconds(entrant, calls):
        is_incumbent = entrant.name in ("torch", "original", "inductor", "aot_eager", "recording")
        parts = entrant.name.replace(", ", "=").split("=")
        matches = sum(part in favoured for part in parts)
        return calls * (8e-3 if is_incumbent else 4e-3) / 8**matches

    return seconds


def install(*favoured):
    race.wall_clock = race.device_clock = clock(*favoured)


def forbid_timing():
    def refuse(entrant, calls):
        raise SystemExit(f"{entrant.name} was timed")

    race.wall_clock = race.device_clock = refuse
