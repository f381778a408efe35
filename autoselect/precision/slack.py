"""Absolute slack, which a candidate gets only where the code that it replaces has that error."""

from collections.abc import Sequence

import numpy as np

from autoselect.precision.comparison import Array

#: However far off the incumbent is. It is what a sum near 1 loses in a few float32 roundings.
MOST = 1e-6


def by_input(inputs: Sequence[Array], errors: Array, allowed: Array) -> Array:
    """Twice the incumbent's worst excess error among inputs of the same sign and exponent."""
    is_off = (errors > allowed) & np.isfinite(errors)
    if not is_off.any():
        return np.zeros_like(errors)
    # The top 12 bits of a float64. Past five operands the first ones' are shifted out.
    binades = np.zeros(errors.shape, dtype=np.uint64)
    for values in inputs:
        binades = (binades << np.uint64(12)) | (values.view(np.uint64) >> np.uint64(52))
    affected, group = np.unique(binades[is_off], return_inverse=True)
    worst = np.zeros(len(affected))
    np.maximum.at(worst, group, errors[is_off])
    nearest = np.searchsorted(affected, binades).clip(max=len(affected) - 1)
    return np.where(affected[nearest] == binades, np.minimum(2 * worst[nearest], MOST), 0.0)


def by_result(truth: Array, errors: Array) -> Array:
    """For rows, where no one input decides an error: what the incumbent loses altogether.

    Code that loses a result of some size, as log_softmax loses -5e-8, errs by as much in larger
    ones. The order of a sum can make that several times more.
    """
    sizes = np.abs(truth)
    lost = np.sort(sizes[(errors >= sizes / 2) & (sizes < MOST)])
    largest_below = np.concatenate([[0.0], lost])[np.searchsorted(lost, sizes, side="right")]
    return np.asarray(np.minimum(16 * largest_below, MOST))
