"""`autoselect report`."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from autoselect.core.dtypes import parse_dtype
from autoselect.core.errors import InputError, unknown
from autoselect.selection.store import bundle
from autoselect.selection.store.decision import Decision, Miss
from autoselect.tools import report
from autoselect.tools.cli.console import Dtypes, Ops, items, tell, write_output
from autoselect.tools.report.wording import EMPTY

Device = Annotated[str | None, typer.Option(help="Part of a device's name, or npu, cuda or cpu.")]


def _is_on(record: Decision | Miss, device: str) -> bool:
    if isinstance(record, Miss) or device in ("cpu", "cuda", "npu"):
        return device == record.device_type
    return device in record.device.lower()


def _names(record: Decision | Miss) -> set[str]:
    """On Ascend, `gelu` is stored as the tanh form that torch_npu computes for it."""
    name = record.subject.lower().replace("normalize", "normalise")
    return {name, "gelu"} if name == "gelu_tanh" and _is_on(record, "npu") else {name}


def _filter(ops: Ops, dtypes: Dtypes, device: Device) -> Callable[[Decision | Miss], bool]:
    names = {name.lower().replace("normalize", "normalise") for name in items(ops) or []}
    types = {parse_dtype(name) for name in items(dtypes) or []}
    return lambda record: (
        (not names or bool(names & _names(record)))
        and (not types or record.dtype in types)
        and (not device or _is_on(record, device.strip().lower()))
    )


def filtered(
    decisions: list[Decision], ops: Ops, dtypes: Dtypes, device: Device, may_be_none: bool = False
) -> list[Decision]:
    kept = list(filter(_filter(ops, dtypes, device), decisions))
    if decisions and not kept and not may_be_none:
        raise InputError(f"the filters match none of the {len(decisions)} decisions")
    return kept


def _of_decisions(
    file: Path | None, format: str, is_silent: bool, ops: Ops, dtypes: Dtypes, device: Device
) -> str:
    """`is_silent` says that the user would not see from the report that it is empty."""
    stored = bundle.read(file) if file else report.stored_decisions()
    missed = [] if file else report.open_misses(stored)
    misses = list(filter(_filter(ops, dtypes, device), missed))
    shown = filtered(stored, ops, dtypes, device, bool(misses))
    text = report.render(shown and report.with_stale_marked(shown), format, misses)
    if misses and format == "csv":
        tell(f"frozen mode had {len(misses)} misses, which every format but csv lists")
    if not stored and is_silent:
        tell(EMPTY)
    return text


def command(
    file: Annotated[
        Path | None,
        typer.Argument(metavar="[FILE]", help="A bundle or an explanation in JSON, not the cache."),
    ] = None,
    format: Annotated[
        str | None, typer.Option(help="table, json, csv, md or html; else by the output's suffix.")
    ] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Else stdout.")] = None,
    ops: Ops = None,
    dtypes: Dtypes = None,
    device: Device = None,
) -> None:
    """Show what was chosen, what it gained, and why the rest lost."""
    chosen = format.lower() if format else report.format_of(output) if output else "table"
    if chosen not in report.FORMATS:
        raise unknown("format", chosen, report.FORMATS)
    if output:
        report.check_output(output, chosen, [file] if file else None)
    try:
        is_silent = bool(output) or chosen in ("json", "csv")
        text = _of_decisions(file, chosen, is_silent, ops, dtypes, device)
    except bundle.NotABundle as other:
        from autoselect.tools.report import explained

        text = explained.render(explained.from_document(other.document, other.path), chosen)
        if ops or dtypes or device:
            raise InputError(f"{file} is an explanation, which takes no filter") from None
    if output:
        bundle.check_nothing_is_dropped(output, text)
        write_output(output, text.encode())
    else:
        print(text, end="")
