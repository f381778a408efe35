"""The `autoselect` command. Exit 0 on success, 1 on a failed job, 2 on bad usage or input."""

import io
import sys
import warnings

import typer

from autoselect import __version__
from autoselect.core.errors import InputError, ToolchainError
from autoselect.tools.cli import advise, bundles, compile, doctor, report, run, warm
from autoselect.tools.cli.console import tell

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"autoselect {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: bool = typer.Option(
        False, "--version", callback=_show_version, help="Show it and exit."
    ),
) -> None:
    """Pick the fastest precise formulation of an op, by measuring it."""


app.command("warm")(warm.command)
app.command("report")(report.command)
app.command("export")(bundles.export_command)
app.command("import")(bundles.import_command)
app.command("clear")(bundles.clear_command)
app.command("doctor")(doctor.command)
app.command("compile")(compile.command)
app.command("advise")(advise.command)
app.command("run", cls=run.Command)(run.command)


def main() -> None:
    arguments, program = sys.argv[1:], None
    if arguments[:1] == ["warm"] and "--" in arguments:
        split = arguments.index("--")
        arguments, program = arguments[:split], arguments[split + 1 :]
    warnings.formatwarning = lambda message, *_, **__: f"{message}\n"
    if isinstance(sys.stdout, io.TextIOWrapper):  # As in files, whatever the locale.
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        app(arguments, prog_name="autoselect", obj=warm.Invocation(arguments, program))
    except (InputError, ToolchainError) as error:
        tell(str(error))
        sys.exit(2)
    except OSError as error:
        tell(str(error))
        sys.exit(1)
