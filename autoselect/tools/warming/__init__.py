"""Tuning ahead of time."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from autoselect.selection.store.decision import Decision

if TYPE_CHECKING:
    import torch

    from autoselect.runtime.op import Op


def warm(
    ops: "Iterable[str | Op] | str | None" = None,
    dtypes: "Iterable[str | torch.dtype] | str | None" = None,
    shapes: Iterable[Sequence[int | range] | int | str] | None = None,
    *,
    device: "str | torch.device | None" = None,
    progress: bool = True,
) -> list[Decision]:
    """Tune every combination in this process, whatever the mode, and return the decisions.

    By default: the six headline ops, in three dtypes, at 1024x1024, on the best device present.
    On an NPU or a GPU, also at 8192x8192. A size may be a range, as in "1..4096x14336" or
    `(range(1, 4097), 14336)`, and each bucket in it is tuned once.

    >>> [d.dtype for d in warm("silu", ["fp32", "bf16"], ["64x64"], progress=False)]
    ['float32', 'bfloat16']
    """
    from autoselect.tools.warming import jobs, runner

    chosen = jobs.parse_device(device)
    result = runner.run(jobs.combinations(ops, dtypes, shapes, chosen), chosen, progress)
    if result.failures:
        raise RuntimeError("; ".join(result.failures))
    return result.decisions
