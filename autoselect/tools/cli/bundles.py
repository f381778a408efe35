"""`autoselect export`, `import` and `clear`."""

from collections import Counter
from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

from autoselect.core import settings
from autoselect.core.errors import InputError
from autoselect.core.libraries import remove_libraries
from autoselect.selection.store import bundle
from autoselect.selection.store.cache import DiskCache
from autoselect.selection.store.decision import Decision
from autoselect.selection.store.privacy import shareable
from autoselect.tools.cli.console import Dtypes, Imports, Ops, import_modules, tell, write_output
from autoselect.tools.cli.report import Device, filtered
from autoselect.tools.report import with_stale_marked
from autoselect.tools.report.wording import EMPTY, disturbance_note, stale_note

File = Annotated[Path, typer.Argument(help="The bundle, a JSON file.")]


def _cache() -> DiskCache:
    return DiskCache(settings.current().cache_dir)


def _merit(decision: Decision) -> tuple[bool, datetime]:
    return not decision.disturbed, bundle.tuning_time(decision)


def _check_nothing_in_use_is_lost(file: Path, cached: list[Decision]) -> None:
    """A program takes decisions from its bundles without copying them into the cache."""
    configured = bundle.files(settings.current().bundles)
    if file.is_file() and any(path.is_file() and file.samefile(path) for path in configured):
        lost = bundle.index([file]).keys() - {decision.id for decision in cached}
        if lost:
            raise InputError(
                f"{file} is a bundle in use, and was left as it is: the cache lacks {len(lost)} of "
                f"its decisions. Run `autoselect import {file}` first, or write to another file"
            )


def export_command(
    file: File, ops: Ops = None, dtypes: Dtypes = None, device: Device = None
) -> None:
    """Write the cache's decisions to a bundle."""
    bundle.check_is_bundle(file)
    cached = _cache().all(Decision)
    _check_nothing_in_use_is_lost(file, cached)
    decisions = filtered(cached, ops, dtypes, device)
    if not decisions:  # Rather than put an empty bundle in the place of a good one.
        tell(EMPTY)
        raise typer.Exit(1)
    write_output(file, bundle.to_bytes(decisions))
    tell(f"wrote {len(decisions)} decisions to {file}")
    for note in filter(
        None, [disturbance_note(decisions), stale_note(with_stale_marked(decisions))]
    ):
        tell(note)


def import_command(file: File, imports: Imports = None) -> None:
    """Merge a bundle into the cache. For each key, the newest undisturbed decision stays."""
    offered = list(map(shareable, bundle.read(file)))
    from autoselect.tools.warming.applicability import ThisMachine

    import_modules(imports)
    machine = ThisMachine()
    faults = {id(decision): machine.fault(decision) for decision in offered}
    sound = [decision for decision in offered if not faults[id(decision)]]
    standing = _cache().publish(sound, lambda old, new: _merit(old) >= _merit(new))
    added = sum(kept is decision for kept, decision in zip(standing, sound, strict=True))
    print(f"{added} imported, {len(sound) - added} already here or older, of {len(offered)}")
    for fault, count in Counter(filter(None, faults.values())).items():
        tell(f"{count} not imported: {fault}")
    for mismatch, count in Counter(filter(None, map(machine.mismatch, sound))).items():
        tell(f"{count} did not apply to this machine, and are kept for one they fit: {mismatch}")


def clear_command() -> None:
    """Remove every decision, verdict, miss and compiled kernel from the cache."""
    cache = _cache()
    count = cache.clear()
    remove_libraries(cache.folder)
    print(f"removed {count} decisions from {cache.folder}")
