"""Builds kernels in batches, and finds those that were built before."""

import ctypes
import functools
import platform
from collections.abc import Mapping
from pathlib import Path

from autoselect.backends import pool
from autoselect.backends.cpu.source import exported
from autoselect.backends.native.launch import CFunction
from autoselect.backends.native.toolchain import Toolchain
from autoselect.core.digest import digest
from autoselect.core.errors import CompileError, ToolchainError
from autoselect.core.libraries import library_path, read_intact, save

# Never -ffast-math: it breaks NaN, and can switch the whole process to flush-to-zero.
_FLAGS = ("-O2", "-fwrapv", "-fno-math-errno")
_TUNING = ("-ffp-contract=fast", "-fno-trapping-math", "-fno-tree-vectorize")
# Without these GCC puts the unrolled copies one after another instead of interleaving them.
_GCC_SCHEDULING = ("-fschedule-insns", "-fsched-pressure")


@functools.cache
def prelude() -> str:
    headers = ("vectors.h", "maths.h", "reductions.h", "pages.h", "driver.h")
    return "".join(Path(__file__).with_name(name).read_text() for name in headers)


class Compiler:
    def __init__(self, processor: str) -> None:
        self._toolchain = toolchain = Toolchain()
        self._flags = [*_FLAGS, *_TUNING, *(() if toolchain.is_clang else _GCC_SCHEDULING)]
        self._flags += ["-march=native"] if platform.machine() == "x86_64" else []
        self.version = toolchain.version
        self.digest = digest(self.version, self._flags, toolchain.users_flags, processor, prelude())
        self._loaded: dict[str, CFunction] = {}
        self._files: dict[str, bytes] = {}

    def functions(self, bodies: list[str], cache_dir: Path) -> list[CFunction | Exception]:
        names = [f"kernel_{digest(self.digest, body)}" for body in bodies]
        unsaved = {n: b for n, b in zip(names, bodies, strict=True) if not self._load(cache_dir, n)}
        missing = [item for item in unsaved.items() if item[0] not in self._loaded]
        failures: dict[str, Exception] = {}
        if missing:
            # Starting the compiler costs as much as a kernel, so each core gets one batch.
            workers = min(len(missing), pool.size())
            batches = [dict(missing[start::workers]) for start in range(workers)]
            for failed in pool.compile_all(self._build, batches):
                failures |= failed
        for name in unsaved.keys() - failures.keys():
            save(library_path(cache_dir, name), self._files[name])
        return [failures.get(name) or self._loaded[name] for name in names]

    def _load(self, cache_dir: Path, name: str) -> bool:
        path = library_path(cache_dir, name)
        file = read_intact(path)
        if file and name not in self._loaded:
            try:
                self._keep(name, ctypes.CDLL(str(path)), file)
            except (OSError, AttributeError):
                return False
        return file is not None

    def _keep(self, name: str, library: ctypes.CDLL, file: bytes) -> None:
        function = library[name]
        self._loaded[name], self._files[name] = function, file

    def _build(self, bodies: Mapping[str, str]) -> dict[str, Exception]:
        try:
            library, file = self._run("".join(exported(*item) for item in bodies.items()))
        except CompileError as error:
            try:
                self._run("")
            except CompileError:
                message = f"{self._toolchain.program} cannot build kernels: {error}"
                raise ToolchainError(message) from None
            if len(bodies) == 1:
                return dict.fromkeys(bodies, error)
            alone = [self._build({name: body}) for name, body in bodies.items()]
            return {name: failure for failed in alone for name, failure in failed.items()}
        for name in bodies:
            self._keep(name, library, file)
        return {}

    def _run(self, code: str) -> tuple[ctypes.CDLL, bytes]:
        return self._toolchain.build(prelude() + code, self._flags, ctypes.CDLL)
