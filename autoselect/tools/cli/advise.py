"""`autoselect advise`."""

import dataclasses
import functools
import sys
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from autoselect.core import settings
from autoselect.core.dtypes import parse_dtype
from autoselect.core.errors import InputError
from autoselect.core.tolerance import parse_tolerance
from autoselect.tools.cli.console import Format, Imports, import_modules, tell
from autoselect.tools.recording import record

if TYPE_CHECKING:
    from autoselect.tools.advice.findings import Advice, Request
    from autoselect.tools.advice.survey import Survey
    from autoselect.tools.advice.workers import Task

# A log that is not a terminal gets a line for this many kernels.
_KERNELS_A_LINE = 20


class Target(str, Enum):
    a3 = "a3"
    sm_90 = "sm_90"


def _examined(tasks: "list[Task]", request: "Request", imports: Imports) -> "list[Advice]":
    from autoselect.tools.advice.workers import examine_all

    parts, console = [], Console(stderr=True)
    columns = ("examining", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        results = examine_all(tasks, request, functools.partial(import_modules, imports))
        for advice in bar.track(results, total=len(tasks)):
            parts.append(advice)
            if not console.is_terminal and len(parts) % _KERNELS_A_LINE == 0:
                tell(f"examined {len(parts)} of {len(tasks)}")
    return parts


def _refuse_unknown_names(survey: "Survey", names: list[str]) -> None:
    from autoselect.backends.targets import sm90
    from autoselect.core.errors import unknown
    from autoselect.kernel.functions import parameters_of, reachable
    from autoselect.tools.advice.usage import names_in

    definitions = [f.definition for function in survey.functions for f in reachable(function)]
    parameters = {parameter.arg for each in definitions for parameter in parameters_of(each)}
    for name in names if definitions and not survey.errors else ():
        if name not in parameters | names_in(definitions) | {"multibuffer", *sm90.OPTIONS}:
            raise unknown("--arg", name, sorted(parameters)[:200])


def _check(advice: "Advice", survey: "Survey", has_compiler: bool) -> None:
    from autoselect.backends.targets import a3
    from autoselect.tools.advice import check

    failures = list(check.failures(advice, bool(survey.functions)))
    for failure in failures:
        tell(f"--check failed: {failure}")
    if not has_compiler:
        tell("--check failed: it needs the compiler, to find scalar loops and tiles that overflow")
        a3.require()
    if remark := check.unchecked(advice):
        tell(remark)
    if failures:
        raise typer.Exit(1)


def command(
    paths: Annotated[
        list[Path], typer.Argument(help="Python files or folders with kernels. They are not run.")
    ],
    target: Annotated[Target, typer.Option(case_sensitive=False)] = Target.a3,
    dtype: Annotated[
        str | None,
        typer.Option(help="States that tensors of no known type, outputs too, hold this."),
    ] = None,
    arg: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=VALUE", help="Such as BLOCK=128, n=i64, or 'x_ptr=*bf16'."),
    ] = None,
    launches: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Compile these, as `run --record` wrote them."),
    ] = None,
    tolerance: Annotated[str | None, typer.Option(help="default, strict or loose.")] = None,
    format: Annotated[Format, typer.Option(case_sensitive=False)] = Format.table,
    diff: Annotated[bool, typer.Option("--diff", help="Print a patch of proven changes.")] = False,
    lists_all: Annotated[
        bool, typer.Option("--all", help="Also small findings, and every site's other forms.")
    ] = False,
    check: Annotated[
        bool,
        typer.Option(
            "--check",
            help="Exit 1 on an unsafe or scalar line, or a kernel that cannot compile or fit.",
        ),
    ] = False,
    imports: Imports = None,
) -> None:
    """Find the lines of kernels that are unsafe, go scalar, or have a cheaper form."""
    assumed = parse_dtype("fp32" if dtype is None else dtype)
    profile = parse_tolerance(tolerance) if tolerance else settings.current().tolerance
    if diff and format == Format.json:
        raise InputError("give --diff or --format json, whose findings each hold their patch")
    recorded = record.read(launches) if launches else []
    if launches and not recorded:
        raise InputError(f"{launches}: it holds no launch, since its program made none")
    from autoselect.backends import require_triton

    require_triton()
    from autoselect.backends.targets import a3, sm90
    from autoselect.tools.advice import findings, stated, wording
    from autoselect.tools.advice.merging import merged
    from autoselect.tools.advice.patches import Patches
    from autoselect.tools.advice.recorded import Matching
    from autoselect.tools.advice.survey import Survey

    given = stated.from_flags(arg or [])
    if target is Target.sm_90:
        sm90.require()
    has_compiler = target is Target.sm_90 or a3.is_installed()
    request = findings.Request(
        assumed, profile, given, has_compiler, lists_all, dtype is not None, target.value
    )
    import_modules(imports)
    survey = Survey(paths)
    _refuse_unknown_names(survey, list(given))
    matching = Matching(recorded, survey.functions)
    for remark in (*survey.misspelt_promises(), *matching.remarks()):
        tell(remark)
    if launches and not matching.launches:
        for error in survey.errors:
            tell(error)
        raise InputError(f"{launches}: none of its launches matches a kernel in these paths")
    request = dataclasses.replace(request, recorded=matching.launches)
    tasks = matching.with_launched(survey.tasks())
    parts = [findings.Advice(errors=survey.errors), *_examined(tasks, request, imports)]
    advice, patches = merged(parts, lists_all, by_work=bool(launches)), Patches(survey)
    if diff:
        sys.stdout.buffer.write(patches.whole(advice.findings))
        if flags := sorted({flag for found in advice.findings for flag in found.needs}):
            tell(f"Some changes are left out until these are stated: {' '.join(flags)}")
        for sentence in wording.what_dtype_states(g for f in advice.findings for g in f.guesses):
            tell(sentence)
        tell(f"{wording.summary(advice, request.has_compiler)} {wording.NOTE}")
    elif format == Format.json:
        print(wording.as_json(advice, patches, has_compiler, lists_all), end="")
        if not any(kernel.compiled for kernel in advice.kernels):
            tell(wording.summary(advice, has_compiler))
    elif survey.folders or not advice.errors:
        print(wording.as_text(advice, patches, request.has_compiler, lists_all), end="")
    for error in advice.errors:
        tell(error)
    if advice.errors:
        raise typer.Exit(2)
    if check:
        _check(advice, survey, has_compiler)
