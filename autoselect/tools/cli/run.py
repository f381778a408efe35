"""`autoselect run`."""

import os
import re
import shutil
import sys
import tempfile
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from autoselect.core import package_names, settings
from autoselect.core.errors import InputError
from autoselect.core.files import head_of
from autoselect.core.tolerance import parse_tolerance
from autoselect.selection.store import bundle
from autoselect.tools import report
from autoselect.tools.cli.console import tell, write_output
from autoselect.tools.ipc.request import Request
from autoselect.tools.recording import journal, record
from autoselect.tools.recording.limit import MAX_LAUNCHES
from autoselect.tools.recording.merging import merged
from autoselect.tools.report import explained
from autoselect.tools.report.explanation import Explanation, duration, fill
from autoselect.tools.running import program, summary, tally
from autoselect.tools.running.summary import counted

_NOTHING = (
    "Only Triton kernels that Python launches are seen, and not those inside torch.compile. "
    "With no device, set TRITON_INTERPRET=1"
)
# pip starts a script through sh where the path of its Python is long.
_PYTHON_SCRIPT = re.compile(r"#!.*python|#!/bin/sh\n'''exec.*python")


class Command(TyperCommand):
    """Our options end at SCRIPT or `-m`. All that follows is the program's, as Python has it."""

    allow_interspersed_args = False

    def parse_args(self, ctx, args):  # type: ignore[no-untyped-def]  # Typer may bundle Click.
        options = [p for p in self.get_params(ctx) if not getattr(p, "is_flag", True)]
        with_values, position = {name for option in options for name in option.opts}, 0
        while position < len(args) and args[position].startswith("-") and args[position] != "--":
            if args[position].startswith("-m"):
                args = [*args[:position], "--", *args[position:]]
                break
            position += 2 if args[position] in with_values else 1
        return super().parse_args(ctx, args)


def _for_python(arguments: Sequence[str]) -> list[str]:
    """A Python command on the PATH, such as torchrun, is a script too."""
    if not arguments or arguments == ["-m"]:
        raise InputError("name the program: `autoselect run SCRIPT`, or `autoselect run -m MODULE`")
    name, *rest = arguments
    if name.startswith("-m") or (not name.startswith("-") and os.access(name, os.R_OK)):
        return list(arguments)
    if (command := shutil.which(name)) and _PYTHON_SCRIPT.match(head_of(Path(command))):
        return [command, *rest]
    hint = "; leave that word out" if Path(name).name.startswith("python") else ""
    raise InputError(f"{name}: there is no such script to read{hint}")


def _of_this_rank(path: Path | None) -> Path | None:
    """Where a launcher has started one of these commands for each rank."""
    rank = os.environ.get("RANK", "")
    is_later = rank.isdecimal() and int(rank) and "LOCAL_RANK" in os.environ
    return path.with_stem(f"{path.stem}.rank{rank}") if path and path.name and is_later else path


def _check_writable(path: Path) -> None:
    """Before the program runs, which may take hours."""
    if path.is_dir():
        raise InputError(f"cannot write {path}: it is a folder")
    folder = Path(os.path.realpath(path)).parent
    is_a_device = path.exists() and not path.is_file()
    if not (is_a_device or (folder.is_dir() and os.access(folder, os.W_OK | os.X_OK))):
        raise InputError(f"cannot write {path}: its folder is missing, or read-only")


def _summary_of_record(kernels: Sequence[record.RecordedKernel], path: Path) -> str:
    if not kernels:
        return f"recorded no launch in {path}. {_NOTHING}"
    calls = sum(kernel.calls for kernel in kernels)
    left_out = calls - sum(launch.calls for kernel in kernels for launch in kernel.launches)
    return (
        f"recorded {counted(calls, 'launch', 'launches')} of "
        f"{counted(len(kernels), 'kernel', 'kernels')} in {path}"
    ) + (
        f"; {left_out:,} are only counted, as a kernel keeps at most {MAX_LAUNCHES} distinct ones"
        if left_out
        else ""
    )


def _options(
    tolerance: str | None, compiler: str | None, dynamic: bool | None, capture: str | None
) -> dict[str, Any]:
    """They are checked here, and not an hour into the program."""
    given = {name: value for name, value in locals().items() if value is not None}
    if tolerance is not None:
        parse_tolerance(tolerance)
    if given.keys() & {"compiler", "capture"}:
        from autoselect.model.options import parse_options

        parse_options(**given)
    return given


def _write_record(folder: Path, path: Path, inputs: Sequence[Path]) -> None:
    kernels = merged(journal.read(folder))
    record.check_is_record(path, inputs)  # The program may have written there itself.
    write_output(path, record.to_bytes(kernels))
    tell(_summary_of_record(kernels, path))


def _tell_what_ran(request: Request, seconds: float, output: Path | None) -> None:
    counts, processes = tally.read(Path(str(request.calls_folder)))
    fill(seen := Explanation(processes=max(processes, 1)), counts, seconds)
    has_rows = bool(seen.regions or seen.skipped)
    if settings.current().mode == "off":
        tell(f"the mode is off. The run took {duration(seen.run_us)}")
    elif has_rows or request.options is not None:
        tell(summary.headline(seen))
    for name in summary.unused_packages(seen, request.packages):
        tell(f"no Triton kernel of {name} was launched")
    if output:
        report.check_output(output, format := report.format_of(output), [])
        bundle.check_nothing_is_dropped(output, text := explained.render(seen, format))
        write_output(output, text.encode())
        tell(f"wrote {output}")
    elif has_rows:
        print(f"\n{summary.details(explained.shareable(seen))}", file=sys.stderr)


def command(
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="SCRIPT [ARGS] | -m MODULE [ARGS]")
    ] = None,
    packages: Annotated[
        list[str] | None, typer.Option(metavar="A,B", help="Select in their Triton kernels too.")
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="REPORT", help=".html, .json, .csv, .md or .txt."),
    ] = None,
    record_path: Annotated[
        Path | None,
        typer.Option(
            "--record",
            metavar="FILE",
            help="Write its Triton launches, for `advise`, and leave its modules alone.",
        ),
    ] = None,
    tolerance: Annotated[str | None, typer.Option(help="default, strict or loose.")] = None,
    compiler: Annotated[str | None, typer.Option(help="A backend, such as inductor.")] = None,
    dynamic: Annotated[bool | None, typer.Option(help="Trace once for all sizes.")] = None,
    capture: Annotated[str | None, typer.Option(help="whole, or blocks to start sooner.")] = None,
) -> None:
    """Run a Python program unedited, selecting in the modules that it calls."""
    words = _for_python(arguments or [])
    inputs = [] if words[0].startswith("-m") else [Path(words[0])]
    is_off = settings.current().mode == "off"
    options = _options(tolerance, compiler, dynamic, capture)
    variables = {"AUTOSELECT_TOLERANCE": options.pop("tolerance")} if tolerance else {}
    names = package_names.parse(",".join(packages or []), "--packages")
    names = list(dict.fromkeys([*package_names.from_environment(), *names]))
    output, record_path = _of_this_rank(output), _of_this_rank(record_path)
    if output:
        _check_writable(output)
        report.check_output(output, report.format_of(output), inputs)
        bundle.check_nothing_is_dropped(output, "{}")
    if record_path:
        if options:
            raise InputError(f"--record leaves modules alone, so --{min(options)} has no effect")
        if output and output.resolve() == record_path.resolve():
            raise InputError("--record and -o name the same file")
        _check_writable(record_path)
        record.check_is_record(record_path, inputs)
    with (
        program.signals_held(),
        tempfile.TemporaryDirectory(prefix="autoselect-", ignore_cleanup_errors=True) as folder,
    ):
        (launches := Path(folder, "launches")).mkdir()
        recorded = str(launches) if record_path else None
        request = Request(folder, recorded, () if is_off else tuple(names), options)
        request = request._replace(options=None) if record_path or is_off else request
        variables |= request.to_environment() | {package_names.VARIABLE: ",".join(names)}
        started = time.perf_counter()
        status = program.run(words, variables)
        endings = [partial(_tell_what_ran, request, time.perf_counter() - started, output)]
        endings += [partial(_write_record, launches, record_path, inputs)] if record_path else []
        for ending in endings:
            try:
                ending()
            except (InputError, OSError) as error:
                tell(str(error))
                status = status or 1
    program.end_like(status)
