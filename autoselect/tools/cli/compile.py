"""`autoselect compile`."""

import json
from enum import Enum
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import track

from autoselect.core.dtypes import FLOATS, parse_dtype, short_name
from autoselect.tools.cli.console import Dtypes, Format, Imports, Ops, import_modules, items, tell
from autoselect.tools.report.terminal import table
from autoselect.tools.report.wording import printable


class Target(str, Enum):
    a3 = "a3"
    ascend950 = "ascend950"


_NOTES = {
    Target.a3: (
        "Compiled to HIVM for the Atlas A3. Each verdict is of the compiler's program on ideal "
        "instructions, run on this CPU. Nothing was timed, and on a device the gate judges again."
    ),
    Target.ascend950: "Theoretical lower bounds for the Ascend 950PR and 950DT, not measurements.",
}


def _verdict(row: dict[str, Any]) -> str:
    if row["precise"] is None:
        return row["reason"] if row["compiles"] else ""
    return "precise" if row["precise"] else str(row["reason"])


def _a3_cells(row: dict[str, Any]) -> dict[str, str]:
    from autoselect.backends.targets import a3

    return {
        "compiles": "yes" if row["compiles"] else "no",
        "as compiled": _verdict(row),
        "largest block": str(row["largest_block"] or ""),
        "same program as": row["same_program_as"] or "",
        "vector instructions": a3.counted(row["instructions"])
        if row["compiles"]
        else row["reason"],
        "published gain": row["published_gain"] or "",
    }


def _ascend950_cells(row: dict[str, Any]) -> dict[str, str]:
    return {
        "cycles per element": f">= {row['cycles_per_element_at_least']:.4f}",
        "not in the table": ", ".join(row["not_in_table"]),
        "native in Ascend C": ", ".join(row["native"]),
        "not native": ", ".join(row["not_native"]),
    }


def _print_invented(rows: list[dict[str, Any]]) -> None:
    formulas = {f"{r['op']} {r['variant']}": r["formula"] for r in rows if r["formula"]}
    if formulas:
        print("\nInvented forms:")
    for name, formula in formulas.items():
        print(printable(f"{name}: {formula}"))


def _without_a_precise_form(rows: list[dict[str, Any]]) -> list[str]:
    names = [(f"{row['op']} in {short_name(row['dtype'])}", row.get("precise")) for row in rows]
    not_rejected = {name for name, is_precise in names if is_precise is not False}
    return list(dict.fromkeys(name for name, _ in names if name not in not_rejected))


def command(
    target: Annotated[Target, typer.Option(case_sensitive=False)],
    ops: Ops = None,
    dtypes: Dtypes = None,
    format: Annotated[Format, typer.Option(case_sensitive=False)] = Format.table,
    imports: Imports = None,
) -> None:
    """Show what each variant becomes on an Ascend chip. No device is needed."""
    from autoselect.backends import require_triton
    from autoselect.backends.targets import a3
    from autoselect.catalogue.registry import by_name
    from autoselect.tools.warming.jobs import parse_op

    a3.require() if target is Target.a3 else require_triton()
    from autoselect.tools import survey

    import_modules(imports)
    chosen = [parse_op(name) for name in items(ops) or []] or list(by_name().values())
    types = [parse_dtype(name) for name in items(dtypes) or FLOATS]
    groups = survey.survey(
        survey.on_a3 if target is Target.a3 else survey.on_ascend950, chosen, types
    )
    console = Console(stderr=True)
    shown = track(
        groups,
        "compiling",
        len(chosen) * len(types),
        console=console,
        disable=not console.is_terminal,
    )
    rows = [row for group in shown for row in group]
    if format is Format.json:
        print(
            json.dumps(
                {"format": 1, "target": target.value, "note": _NOTES[target], "variants": rows},
                indent=1,
            )
        )
    else:
        cells = _a3_cells if target is Target.a3 else _ascend950_cells
        lines = [
            {"op": r["op"], "dtype": short_name(r["dtype"]), "variant": r["variant"], **cells(r)}
            for r in rows
        ]
        print(f"{_NOTES[target]}\n")
        shown_cells = [[[printable(cell)] for cell in line.values()] for line in lines]
        print(table(list(lines[0]), shown_cells).rstrip() if lines else "There is no form to show.")
        _print_invented(rows)
    for name in (hopeless := _without_a_precise_form(rows)):
        tell(f"every form of {name} is rejected, so it would run torch")
    raise typer.Exit(0 if all(row.get("compiles", True) for row in rows) and not hopeless else 1)
