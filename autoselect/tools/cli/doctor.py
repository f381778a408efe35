"""`autoselect doctor`."""

import dataclasses
import json
from pathlib import Path
from typing import Annotated

import typer

from autoselect.core.files import check_replaceable
from autoselect.selection.store.privacy import with_relative_paths
from autoselect.tools.cli.console import write_output
from autoselect.tools.doctor.diagnosis import diagnose
from autoselect.tools.report.wording import printable


def _without_absolute_paths(value: object) -> object:
    """A bug report is public, and the names of a user and their folders are not its business."""
    if isinstance(value, dict):
        return {with_relative_paths(k): _without_absolute_paths(v) for k, v in value.items()}
    if isinstance(value, list):
        return list(map(_without_absolute_paths, value))
    return with_relative_paths(value) if isinstance(value, str) else value


def command(
    selftest: Annotated[
        bool,
        typer.Option(
            "--selftest", help="Run ops, regions, training and kernels on the best device."
        ),
    ] = False,
    output: Annotated[Path, typer.Option("--output", "-o", help="The self-test's file.")] = Path(
        "autoselect-selftest.json"
    ),
) -> None:
    """Check the installation, and say how to fix what is wrong."""
    if selftest:
        check_replaceable(output, "a self-test", r'\{\s*"facts":')
    diagnosis = diagnose(selftest)
    lines = [f"{name:<14} {value}" for name, value in diagnosis.facts.items()]
    if tested := diagnosis.findings.get("selftest"):
        passed = sum(check["passed"] for check in tested["checks"])
        lines.append(
            f"{'self-test':<14} {passed} of {len(tested['checks'])} passed on {tested['device']}"
        )
    for problem in diagnosis.problems:
        lines += ["", f"problem: {problem.what}", f"    fix: {problem.fix}"]
    lines += [] if diagnosis.problems else ["", "No problems found."]
    print("\n".join(map(printable, lines)))
    if selftest:
        text = json.dumps(_without_absolute_paths(dataclasses.asdict(diagnosis)), indent=1)
        write_output(output, f"{text}\n".encode())
        print(f"Wrote {output}. Attach it to a bug report.")
    raise typer.Exit(1 if diagnosis.problems else 0)
