"""The decorator's options for model code."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from autoselect.core.errors import InputError, unknown
from autoselect.core.tolerance import Tolerance, parse_tolerance

# A Dynamo backend, or its name.
Compiler = str | Callable[..., Any]
CAPTURES = ("whole", "blocks")


@dataclass(frozen=True)
class Options:
    tolerance: str | Tolerance | None = None
    compiler: Compiler | None = None
    dynamic: bool | None = None
    capture: str = "whole"

    @property
    def identity(self) -> object:
        """Equal for options that can share traces. A callable compiler may have no hash."""
        compiler = id(self.compiler) if callable(self.compiler) else self.compiler
        return self.tolerance, compiler, self.dynamic


def _check_compiler(compiler: object) -> None:
    if compiler == "autoselect":
        raise InputError("compiler names a backend to stack on, such as 'inductor', not ours")
    if isinstance(compiler, str):
        if compiler not in (known := torch.compiler.list_backends(exclude_tags=())):
            raise unknown("compiler", compiler, [name for name in known if name != "autoselect"])
    elif compiler is not None and not callable(compiler):
        raise TypeError(f"compiler must be a Dynamo backend or its name, not {compiler!r}")


def parse_options(
    tolerance: str | Tolerance | None = None,
    compiler: Compiler | None = None,
    dynamic: bool | None = None,
    capture: str = "whole",
) -> Options:
    _check_compiler(compiler)
    if not isinstance(dynamic, bool | None):
        raise TypeError(f"dynamic must be True, False or None, not {dynamic!r}")
    if capture not in CAPTURES:
        raise unknown("capture", str(capture), CAPTURES)
    parsed = None if tolerance is None else parse_tolerance(tolerance)
    return Options(parsed, compiler, dynamic, capture)
