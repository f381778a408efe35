"""`autoselect run`."""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer
from typer.core import TyperCommand

from autoselect.core.errors import InputError
from autoselect.tools.cli.console import tell, write_output
from autoselect.tools.recording import journal, program, record
from autoselect.tools.recording.limit import MAX_LAUNCHES
from autoselect.tools.recording.merging import merged

_NOTHING = (
    "Only Triton kernels that Python launches are seen, and not those inside torch.compile. "
    "With no device, set TRITON_INTERPRET=1"
)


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


def _script_of(arguments: Sequence[str]) -> list[Path]:
    """None for a module."""
    if not arguments or arguments == ["-m"]:
        raise InputError("name the program: `autoselect run --record FILE SCRIPT`, or `-m MODULE`")
    if arguments[0].startswith("-m"):
        return []
    if arguments[0].startswith("-") or not os.access(arguments[0], os.R_OK):
        raise InputError(f"{arguments[0]}: there is no such script to read")
    return [Path(arguments[0])]


def _check_writable(path: Path) -> None:
    """Before the program runs, which may take hours."""
    if path.is_dir():
        raise InputError(f"cannot write {path}: it is a folder")
    folder = Path(os.path.realpath(path)).parent
    is_a_device = path.exists() and not path.is_file()
    if not (is_a_device or (folder.is_dir() and os.access(folder, os.W_OK | os.X_OK))):
        raise InputError(f"cannot write {path}: its folder is missing, or read-only")


def _counted(count: int, one: str, many: str) -> str:
    return f"{count:,} {one if count == 1 else many}"


def _summary(kernels: Sequence[record.RecordedKernel], path: Path) -> str:
    if not kernels:
        return f"recorded no launch in {path}. {_NOTHING}"
    calls = sum(kernel.calls for kernel in kernels)
    left_out = calls - sum(launch.calls for kernel in kernels for launch in kernel.launches)
    return (
        f"recorded {_counted(calls, 'launch', 'launches')} of "
        f"{_counted(len(kernels), 'kernel', 'kernels')} in {path}"
    ) + (
        f"; {left_out:,} are only counted, as a kernel keeps at most {MAX_LAUNCHES} distinct ones"
        if left_out
        else ""
    )


def command(
    path: Annotated[
        Path,
        typer.Option("--record", metavar="FILE", help="Write its Triton launches, for `advise`."),
    ],
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="SCRIPT [ARGS] | -m MODULE [ARGS]")
    ] = None,
) -> None:
    """Run a Python program unedited, and record how it launches its kernels."""
    inputs = _script_of(arguments or [])
    _check_writable(path)
    record.check_is_record(path, inputs)
    with (
        program.signals_held(),
        tempfile.TemporaryDirectory(prefix="autoselect-", ignore_cleanup_errors=True) as folder,
    ):
        status = program.run(arguments or [], {journal.VARIABLE: folder})
        try:
            kernels = merged(journal.read(Path(folder)))
            record.check_is_record(path, inputs)  # The program may have written there itself.
            write_output(path, record.to_bytes(kernels))
            tell(_summary(kernels, path))
        except (InputError, OSError) as error:
            tell(str(error))
            status = status or 1
    program.end_like(status)
