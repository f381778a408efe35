"""The launches of all of a program's processes, as one record."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Sequence

from autoselect.selection.store.privacy import relative_path
from autoselect.tools.recording import record
from autoselect.tools.recording.journal import Line
from autoselect.tools.recording.limit import MAX_LAUNCHES, Kept
from autoselect.tools.recording.record import RecordedKernel, RecordedLaunch


def _launches(lines: Sequence[Line], limit: int) -> list[RecordedLaunch]:
    kept: Kept[RecordedLaunch] = Kept(limit)
    for line in lines:
        if line.launch is None:
            continue
        text, new = repr(line.launch), functools.partial(RecordedLaunch, **line.launch)
        if launch := kept.place(text, line.likeness, new):
            own = line.calls if text in kept.entries else 0
            launch.calls += own
            launch.similar_calls += line.calls - own + line.similar_calls
    return sorted(kept.entries.values(), key=lambda launch: -launch.calls - launch.similar_calls)


def merged(lines: Iterable[Line]) -> list[RecordedKernel]:
    """With fewer launches for each kernel, if the file would be too large to read."""
    by_kernel, relative = defaultdict(list), functools.cache(relative_path)
    for line in lines:
        if line.calls:
            by_kernel[relative(line.file), line.name].append(line)
    limit = MAX_LAUNCHES
    while True:
        kernels = [
            RecordedKernel(
                name, file, sum(n.calls + n.similar_calls for n in own), _launches(own, limit)
            )
            for (file, name), own in sorted(by_kernel.items())
        ]
        if limit == 1 or len(record.to_bytes(kernels)) <= record.MAX_BYTES:
            return kernels
        limit //= 2
