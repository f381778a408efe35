"""Compiles for the Atlas A3 with Huawei's compiler, as far as it goes without CANN: to HIVM."""

import functools
import importlib.util
import re
import subprocess
import tempfile
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autoselect import triton_internals
from autoselect.backends.triton_source import Tile
from autoselect.digest import digest
from autoselect.dtypes import short_name
from autoselect.errors import CompileError, ToolchainError
from autoselect.formula.program import Program

ARCHITECTURE = "Ascend910_9382"
INSTALL_LINE = "pip install triton-ascend==3.2.0 ascendnpu-ir==1.2.0 pybind11 'numpy<2.4'"
BLOCK = 4096
LARGEST_BLOCK_TRIED = 2**17
ROW_LENGTH = 128
_TIMEOUT_S = 120
_FLAGS = (
    f"--target={ARCHITECTURE}",
    "--enable-auto-multi-buffer=True",
    "--enable-auto-bind-sub-block=True",
    "--enable-hfusion-compile=true",
    "--enable-hivm-compile=true",
    "--enable-triton-kernel-compile=true",
)
_front_end = threading.Lock()


@dataclass(frozen=True)
class Compiled:
    instructions: list[str]
    #: Equal for programs that are the same.
    digest: str
    hivm: str


def _compiler() -> Path | None:
    spec = importlib.util.find_spec("ascendnpuir")
    return Path(spec.origin).parent / "bin" / "bishengir-compile" if spec and spec.origin else None


def is_installed() -> bool:
    if _compiler() is None or not all(map(importlib.util.find_spec, ("triton", "pybind11"))):
        return False
    return triton_internals.has_ascend_backend()


def require() -> None:
    if not is_installed():
        raise ToolchainError(
            "the A3 compiler is not installed. In an environment without stock triton "
            f"(Python 3.11 or older), run: {INSTALL_LINE}"
        )


def _to_linalg(function: Any, signature: dict[str, str]) -> str:
    with _front_end:
        return triton_internals.ascend_linalg(function, signature, ARCHITECTURE)


def _to_hivm(linalg: str) -> str:
    with tempfile.TemporaryDirectory(prefix="autoselect-") as scratch:
        source, hivm = Path(scratch, "kernel.mlir"), Path(scratch, "module.hivm.opt.mlir")
        source.write_text(linalg)
        command = [
            str(_compiler()),
            str(source),
            *_FLAGS,
            f"--save-temps={scratch}",
            "-o",
            "kernel",
        ]
        done = subprocess.run(
            command, cwd=scratch, capture_output=True, text=True, timeout=_TIMEOUT_S, check=False
        )
        # Without CANN's last stage it always exits 1, so success is the file.
        if not hivm.exists():
            raise RuntimeError(done.stderr)
        return hivm.read_text()


def _effects(hivm: str) -> list[str]:
    """The lines that do something, with each value named after how it is computed.

    The same program comes out with its constants and address arithmetic in varying order.
    """
    names: dict[str, str] = {}
    effects: list[str] = []
    for line in (re.sub(r"\s*loc\(.*", "", line).strip() for line in hivm.splitlines()):
        result, _, operation = line.partition(" = ") if line.startswith("%") else ("", "", line)
        spelled = re.sub(r"%\w+", lambda value: names.get(value[0], value[0]), operation)
        is_pure = re.match(r"arith\.|affine\.|memref\.(\w*cast|subview|\w+_shape) ", operation)
        if not is_pure and not line.startswith("#loc"):
            effects.append(spelled)
        names[result.partition(":")[0]] = digest(spelled, None if is_pure else len(effects))
    return effects


def read_hivm(hivm: str) -> Compiled:
    instructions = re.findall(r"call @((?:v|cast|reduce|enablevc)\w+)\(", hivm)
    return Compiled(instructions, digest(_effects(hivm)), hivm)


@functools.cache
def compile_program(program: Program, block: int = BLOCK) -> Compiled:
    """The kernel that the NPU backend would launch. Raises CompileError with the reason."""
    from autoselect.backends.npu import ascend_library_function, explain_ascend_failure
    from autoselect.backends.triton_backend import jit_kernel

    has_rows = program.reduces or any(access != "full" for _, access in program.inputs)
    tile = Tile(ROW_LENGTH, block // ROW_LENGTH) if has_rows else Tile(block)
    try:
        function = jit_kernel(program, tile, ascend_library_function)
        pointers = [
            f"*{short_name(d)}" for d in (program.formula.dtype, *(i.dtype for i in program.inputs))
        ]
        types = pointers + ["i32"] * (len(function.arg_names) - len(pointers))
        return read_hivm(
            _to_hivm(_to_linalg(function, dict(zip(function.arg_names, types, strict=True))))
        )
    except Exception as error:
        detail = (
            RuntimeError(error.stderr.decode())
            if isinstance(error, subprocess.CalledProcessError)
            else error
        )
        raise CompileError(explain_ascend_failure(detail)) from error


def largest_block(program: Program) -> int | None:
    """The largest power of two that fits the Unified Buffer, if need be without multi-buffering."""

    def fits(block: int) -> bool:
        try:
            compile_program(program, block)
        except CompileError:
            return False
        return True

    block = 4 * BLOCK  # Most formulas end near here.
    if fits(block):
        while block < LARGEST_BLOCK_TRIED and fits(2 * block):
            block *= 2
        return block
    return next((b for b in (block >> n for n in range(1, 7)) if fits(b)), None)
