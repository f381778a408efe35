"""Compiles for the Atlas A3 with Huawei's compiler, as far as it goes without CANN: to HIVM."""

import functools
import importlib.util
import os
import re
import subprocess
import tempfile
import threading
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from autoselect.backends.triton_source import Tile
from autoselect.core import triton_internals
from autoselect.core.digest import digest
from autoselect.core.dtypes import short_name
from autoselect.core.errors import CompileError, ToolchainError, UnsupportedError
from autoselect.formula.program import Program

ARCHITECTURE = "Ascend910_9382"
INSTALL_LINE = "pip install triton-ascend==3.2.0 ascendnpu-ir==1.2.0 pybind11 'numpy<2.4'"
BLOCK = 4096
LARGEST_BLOCK_TRIED = 2**17
ROW_LENGTH = 128
TIMEOUT_S = 45
_FLAGS = (
    f"--target={ARCHITECTURE}",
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
    #: Whether it fitted the Unified Buffer only once the compiler gave multi-buffering up.
    lost_multibuffering: bool = False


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


def _to_hivm(linalg: str, multibuffer: bool) -> Compiled:
    with tempfile.TemporaryDirectory(prefix="autoselect-") as scratch:
        source, hivm = Path(scratch, "kernel.mlir"), Path(scratch, "module.hivm.opt.mlir")
        source.write_text(linalg)
        flags = [*_FLAGS, f"--enable-auto-multi-buffer={multibuffer}", f"--save-temps={scratch}"]
        flags += ["--enable-debug-info=true"] if " loc(" in linalg else []
        command = [str(_compiler()), str(source), *flags, "-o", "kernel"]
        done = subprocess.run(
            command, cwd=scratch, capture_output=True, text=True, timeout=TIMEOUT_S, check=False
        )
        # Without CANN's last stage it always exits 1, so success is the file.
        if not hivm.exists():
            raise RuntimeError(done.stderr if done.returncode > 0 else "the compiler crashed")
        lost = multibuffer and "enable-auto-multi-buffer to false" in done.stderr
        return replace(read_hivm(hivm.read_text()), lost_multibuffering=lost)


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


def counted(instructions: Iterable[str]) -> str:
    """Such as "3: vexp, 2 vmuls". The rest of an instruction's name is its rank and type."""
    counts = Counter(name.partition("_")[0] for name in instructions)
    return f"{counts.total()}: " + ", ".join(
        f"{n} {name}" if n > 1 else name for name, n in counts.items()
    )


def keep_source_lines() -> None:
    """From now on in this process, each step of a compiled program names its file and line."""
    os.environ["TRITON_DISABLE_LINE_INFO"] = "0"


def compile_kernel(
    function: Any, types: dict[str, str], constants: dict[str, Any], multibuffer: bool = True
) -> Compiled:
    """Raises CompileError with the reason, from the compiler's own error."""
    from autoselect.backends.npu import explain_ascend_failure

    try:
        with _front_end:
            linalg = triton_internals.ascend_linalg(function, types, constants, ARCHITECTURE)
        return _to_hivm(linalg, multibuffer)
    except subprocess.TimeoutExpired as error:
        raise CompileError(f"the compiler took longer than the limit of {TIMEOUT_S} s") from error
    except subprocess.CalledProcessError as error:
        cause = error.stderr.decode() if error.returncode > 0 else "the compiler crashed"
        raise CompileError(explain_ascend_failure(RuntimeError(cause))) from error
    except Exception as error:
        raise CompileError(explain_ascend_failure(error)) from error


@functools.cache
def compile_program(program: Program, block: int = BLOCK) -> Compiled:
    """The kernel that the NPU backend would launch. Raises CompileError with the reason."""
    from autoselect.backends.npu import ascend_library_function
    from autoselect.backends.triton_backend import jit_kernel

    has_rows = program.reduces or any(access != "full" for _, access in program.inputs)
    tile = Tile(ROW_LENGTH, block // ROW_LENGTH) if has_rows else Tile(block)
    try:
        function = jit_kernel(program, tile, ascend_library_function)
    except UnsupportedError as error:
        raise CompileError(str(error)) from error
    dtypes = (program.formula.dtype, *(each.dtype for each in program.inputs))
    types = [f"*{short_name(dtype)}" for dtype in dtypes]
    types += ["i32"] * (len(function.arg_names) - len(types))
    return compile_kernel(function, dict(zip(function.arg_names, types, strict=True)), {})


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
