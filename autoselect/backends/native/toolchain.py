"""The system's C compiler."""

import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from autoselect.core.errors import CompileError, ToolchainError, summary
from autoselect.core.libraries import with_checksum

Library = TypeVar("Library")

COMPILE_TIMEOUT_S = 120


def _find_command() -> list[str]:
    named = shlex.split(os.environ.get("CC", ""))
    for command in [named] if named else [["cc"], ["gcc"], ["clang"]]:
        if shutil.which(command[0]):
            return command
    missing = f"CC names {named[0]!r}, which was not found" if named else "no C compiler was found"
    raise ToolchainError(f"{missing}. Install gcc or clang, or set CC")


class Toolchain:
    def __init__(self) -> None:
        self.program, *self.users_flags = command = _find_command()
        try:
            banner = subprocess.run(
                [*command, "--version"], capture_output=True, text=True, check=True, timeout=20
            ).stdout
        except (OSError, subprocess.SubprocessError) as error:
            raise ToolchainError(f"{self.program} does not run: {summary(error)}") from None
        self.version = banner.partition("\n")[0].strip()
        self.is_clang = "clang" in banner

    def build(
        self, code: str, flags: Sequence[str], load: Callable[[str], Library]
    ) -> tuple[Library, bytes]:
        """A shared library, loaded, and the file to `save` for it."""
        command = [self.program, "-shared", "-fPIC", "-pipe", "-w", *flags, *self.users_flags]
        try:
            with tempfile.TemporaryDirectory(prefix="autoselect-") as scratch:
                output = Path(scratch, "library.so")
                result = subprocess.run(
                    [*command, "-x", "c", "-", "-o", str(output), "-lm"],
                    input=code,
                    capture_output=True,
                    text=True,
                    timeout=COMPILE_TIMEOUT_S,
                    check=False,
                )
                if result.returncode:
                    raise CompileError(summary(CompileError(result.stderr or "it failed silently")))
                return load(str(output)), with_checksum(output.read_bytes())
        except (OSError, ImportError, subprocess.TimeoutExpired) as error:
            raise CompileError(summary(error)) from None
