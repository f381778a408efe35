"""Builds C with the system compiler, and keeps the libraries in the cache folder."""

import ctypes
import functools
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from autoselect.backends.cpu.source import exported
from autoselect.digest import digest
from autoselect.errors import CompileError, ToolchainError, summary
from autoselect.store.files import private_folder, write_atomically

Function = Callable[[bytes, bytes], None]

COMPILE_TIMEOUT_S = 120
# Never -ffast-math: it breaks NaN, and can switch the whole process to flush-to-zero.
_FLAGS = ("-O2", "-shared", "-fPIC", "-pipe", "-w", "-fwrapv", "-fno-math-errno")
_TUNING = ("-ffp-contract=fast", "-fno-trapping-math", "-fno-tree-vectorize")
# Without these GCC puts the unrolled copies one after another instead of interleaving them.
_GCC_SCHEDULING = ("-fschedule-insns", "-fsched-pressure")
_CHECKSUM_BYTES = hashlib.sha256().digest_size


@functools.cache
def prelude() -> str:
    headers = ("vectors.h", "maths.h", "driver.h")
    return "".join(Path(__file__).with_name(name).read_text() for name in headers)


def _find_command() -> list[str]:
    named = shlex.split(os.environ.get("CC", ""))
    for command in [named] if named else [["cc"], ["gcc"], ["clang"]]:
        if shutil.which(command[0]):
            return command
    missing = f"CC names {named[0]!r}, which was not found" if named else "no C compiler was found"
    raise ToolchainError(f"{missing}. Install gcc or clang, or set CC")


class Compiler:
    def __init__(self, processor: str) -> None:
        command = _find_command()
        try:
            banner = subprocess.run(
                [*command, "--version"], capture_output=True, text=True, check=True, timeout=20
            ).stdout
        except (OSError, subprocess.SubprocessError) as error:
            raise ToolchainError(f"{command[0]} does not run: {summary(error)}") from None
        flags = [*_FLAGS, *_TUNING, *(() if "clang" in banner else _GCC_SCHEDULING)]
        flags += ["-march=native"] if platform.machine() == "x86_64" else []
        self.version = banner.partition("\n")[0].strip()
        self.command = [command[0], *flags, *command[1:]]
        self.digest = digest(self.version, self.command[1:], processor, prelude())
        self._loaded: dict[str, Function] = {}
        self._files: dict[str, bytes] = {}

    def functions(self, bodies: list[str], cache_dir: Path) -> list[Function | Exception]:
        names = [f"kernel_{digest(self.digest, body)}" for body in bodies]
        folder = cache_dir / "kernels"
        unsaved = {n: b for n, b in zip(names, bodies, strict=True) if not self._load(folder, n)}
        missing = [item for item in unsaved.items() if item[0] not in self._loaded]
        failures: dict[str, Exception] = {}
        if missing:
            # Starting the compiler costs as much as a kernel, so each core gets one batch.
            workers = min(len(missing), len(os.sched_getaffinity(0)))
            with ThreadPoolExecutor(workers) as pool:
                batches = [dict(missing[start::workers]) for start in range(workers)]
                for failed in pool.map(self._build, batches):
                    failures |= failed
        with suppress(OSError):  # The kernels are loaded, and the store warns of such a folder.
            for name in unsaved.keys() - failures.keys():
                private_folder(folder)
                write_atomically(folder / f"{name}.so", self._files[name], durable=False)
        return [failures.get(name) or self._loaded[name] for name in names]

    def _load(self, folder: Path, name: str) -> bool:
        path = folder / f"{name}.so"
        try:
            file = path.read_bytes()
            # Mapping a truncated library kills the process, so it is checked first.
            if file != _with_checksum(file[:-_CHECKSUM_BYTES]):
                return False
            if name not in self._loaded:
                self._keep(name, ctypes.CDLL(str(path)), file)
        except (OSError, AttributeError):
            return False
        return True

    def _keep(self, name: str, library: ctypes.CDLL, file: bytes) -> None:
        function = library[name]
        function.restype = None
        self._loaded[name], self._files[name] = function, file

    def _build(self, bodies: Mapping[str, str]) -> dict[str, Exception]:
        try:
            library, file = self._run("".join(exported(*item) for item in bodies.items()))
        except CompileError as error:
            try:
                self._run("")
            except CompileError:
                raise ToolchainError(f"{self.command[0]} cannot build kernels: {error}") from None
            if len(bodies) == 1:
                return dict.fromkeys(bodies, error)
            alone = [self._build({name: body}) for name, body in bodies.items()]
            return {name: failure for failed in alone for name, failure in failed.items()}
        for name in bodies:
            self._keep(name, library, file)
        return {}

    def _run(self, code: str) -> tuple[ctypes.CDLL, bytes]:
        try:
            with tempfile.TemporaryDirectory(prefix="autoselect-") as scratch:
                output = Path(scratch, "kernels.so")
                result = subprocess.run(
                    [*self.command, "-x", "c", "-", "-o", str(output), "-lm"],
                    input=prelude() + code,
                    capture_output=True,
                    text=True,
                    timeout=COMPILE_TIMEOUT_S,
                    check=False,
                )
                if result.returncode:
                    raise CompileError(summary(CompileError(result.stderr or "it failed silently")))
                return ctypes.CDLL(str(output)), _with_checksum(output.read_bytes())
        except (OSError, subprocess.TimeoutExpired) as error:
            raise CompileError(summary(error)) from None


def _with_checksum(library: bytes) -> bytes:
    """The loader ignores what follows a library's last section."""
    return library + hashlib.sha256(library).digest()
