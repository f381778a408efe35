"""What the commands share: messages, list options, and the user's modules."""

import importlib
import importlib.util
import sys
from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from autoselect.core.errors import InputError, summary
from autoselect.core.files import write_atomically
from autoselect.tools.report.wording import printable
from autoselect.tools.warming.shapes import rejoin_brackets

Ops = Annotated[list[str] | None, typer.Option("--ops", "--op", help="Such as tanh,sigmoid.")]
Dtypes = Annotated[list[str] | None, typer.Option("--dtypes", "--dtype", help="Such as fp32,bf16.")]
Imports = Annotated[
    list[str] | None,
    typer.Option("--import", metavar="MODULE", help="A module or .py file that defines ops."),
]


def tell(message: str) -> None:
    print(f"autoselect: {printable(message)}", file=sys.stderr)


def items(option: list[str] | None) -> list[str] | None:
    """An option may be repeated, or hold several values between commas."""
    if not option:
        return None
    values = [item.strip() for text in option for item in rejoin_brackets(text.split(","))]
    if not any(values):
        raise InputError("an option was given an empty list")
    return [value for value in values if value]


def write_output(path: Path, content: bytes) -> None:
    try:
        write_atomically(path, content)
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError) as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror}") from None


def import_modules(names: list[str] | None) -> None:
    for name in names or []:
        is_file = name.endswith(".py")
        sys.path.insert(0, str(Path(name).absolute().parent if is_file else Path.cwd()))
        try:
            importlib.import_module(Path(name).stem if is_file else name)
        except Exception as error:
            raise InputError(f"--import {name}: {summary(error)}") from None


class Format(str, Enum):
    table = "table"
    json = "json"
