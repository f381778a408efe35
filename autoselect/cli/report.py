"""`autoselect report`."""

from pathlib import Path
from typing import Annotated

import typer

from autoselect import report
from autoselect.cli.console import Dtypes, Ops, items, tell, write_output
from autoselect.dtypes import parse_dtype
from autoselect.errors import InputError
from autoselect.report.wording import EMPTY
from autoselect.store import bundle
from autoselect.store.decision import Decision

Device = Annotated[str | None, typer.Option(help="Part of a device's name, or npu, cuda or cpu.")]

_TOOLCHAIN_MARKS = {"cpu": "compiler", "cuda": "cuda", "npu": "cann"}


def _is_on(decision: Decision, device: str) -> bool:
    if device in _TOOLCHAIN_MARKS:
        return _TOOLCHAIN_MARKS[device] in decision.toolchain
    return device in decision.device.lower()


def _names(decision: Decision) -> set[str]:
    """On Ascend, `gelu` is stored as the tanh form that torch_npu computes for it."""
    name = decision.subject.lower().replace("normalize", "normalise")
    return {name, "gelu"} if name == "gelu_tanh" and _is_on(decision, "npu") else {name}


def filtered(decisions: list[Decision], ops: Ops, dtypes: Dtypes, device: Device) -> list[Decision]:
    names = {name.lower().replace("normalize", "normalise") for name in items(ops) or []}
    types = {parse_dtype(name) for name in items(dtypes) or []}
    kept = [
        decision
        for decision in decisions
        if (not names or names & _names(decision))
        and (not types or decision.dtype in types)
        and (not device or _is_on(decision, device.strip().lower()))
    ]
    if decisions and not kept:
        raise InputError(f"the filters match none of the {len(decisions)} decisions")
    return kept


def command(
    file: Annotated[
        Path | None, typer.Argument(metavar="[BUNDLE]", help="Report on this, not the cache.")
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
    stored = bundle.read(file) if file else report.stored_decisions()
    text = report.render(filtered(stored, ops, dtypes, device), chosen)
    if not stored and (output or chosen in ("json", "csv")):
        tell(EMPTY)
    if output:
        write_output(output, text.encode())
    else:
        print(text, end="")
