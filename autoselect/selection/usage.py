"""Counts the calls that were given a kernel, so that `verify` can tell when none was."""

kernels_chosen = 0


def note_kernel() -> None:
    global kernels_chosen
    kernels_chosen += 1
