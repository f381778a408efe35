"""The system's C compiler, and the library files that it leaves in the cache folder."""

import hashlib
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from autoselect.core.errors import CompileError, ToolchainError, summary
from autoselect.core.files import private_folder, write_atomically

Library = TypeVar("Library")

COMPILE_TIMEOUT_S = 120
_CHECKSUM_BYTES = hashlib.sha256().digest_size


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
                return load(str(output)), _with_checksum(output.read_bytes())
        except (OSError, ImportError, subprocess.TimeoutExpired) as error:
            raise CompileError(summary(error)) from None


def _with_checksum(library: bytes) -> bytes:
    """The loader ignores what follows a library's last section."""
    return library + hashlib.sha256(library).digest()


def library_path(cache_dir: Path, name: str) -> Path:
    return cache_dir / "kernels" / f"{name}.so"


def read_intact(path: Path) -> bytes | None:
    """Mapping a truncated library kills the process, so a file is checked before it is loaded."""
    with suppress(OSError):
        file = path.read_bytes()
        if file == _with_checksum(file[:-_CHECKSUM_BYTES]):
            return file
    return None


def save(path: Path, file: bytes) -> None:
    with suppress(OSError):  # The library is loaded, and the store warns of such a folder.
        private_folder(path.parent)
        write_atomically(path, file, durable=False)


def remove_libraries(cache_dir: Path) -> None:
    """Ours are known by their names and their checksums. The folder may hold other files."""
    for path in (cache_dir / "kernels").glob("*.so"):
        if re.fullmatch("(kernel|warm_path)_[0-9a-f]{32}", path.stem) and read_intact(path):
            path.unlink(missing_ok=True)
