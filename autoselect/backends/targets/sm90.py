"""Compiles for NVIDIA's sm_90 with stock Triton and no GPU, and counts the instructions."""

import re
import subprocess
import tempfile
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from autoselect.backends.targets.work import UNKNOWN_PASSES, Work
from autoselect.core import triton_internals
from autoselect.core.digest import digest
from autoselect.core.errors import CompileError, ToolchainError, summary

CAPABILITY = 90
#: The options of a launch that change the program, each with Triton's default.
OPTIONS = {"num_warps": 4, "num_stages": 3, "enable_fp_fusion": True}
TIMEOUT_S = 45


class Launch(NamedTuple):
    """All that Triton compiles in."""

    types: dict[str, str]
    constants: dict[str, Any]
    #: The pointers and integers that are multiples of 16.
    aligned: Collection[str]
    options: dict[str, Any]


@dataclass(frozen=True)
class Compiled:
    #: Equal for programs that are the same.
    digest: str
    work: Work
    lost_multibuffering = False


def require() -> None:
    if triton_internals.has_ascend_backend() or not triton_internals.nvidia_tool("nvdisasm"):
        raise ToolchainError(
            "sm_90 needs stock Triton. In an environment without triton-ascend, "
            "run: pip install triton"
        )


def _source(function: Any, launch: Launch) -> Any:
    from triton.compiler import ASTSource

    names = function.arg_names
    types = {name: launch.types.get(name, "constexpr") for name in names}
    facts = {(names.index(name),): [["tt.divisibility", 16]] for name in launch.aligned}
    return ASTSource(function, types, launch.constants, attrs=facts)


def _target() -> Any:
    from triton.backends.compiler import GPUTarget

    return GPUTarget("cuda", CAPABILITY, 32)


def run_front_end(function: Any, launch: Launch) -> None:
    triton_internals.nvidia_front_end(_source(function, launch), _target(), launch.options)


def read_sass(sass: str) -> Compiled:
    """The main loop is the longest with a matrix product in it, or else the longest."""
    instructions: list[str] = []
    labels: dict[str, int] = {}
    loops: dict[int, range] = {}
    for line in sass.splitlines():
        if label := re.match(r"\s*(\.L_\w+):", line):
            labels[label[1]] = len(instructions)
        elif (found := re.search(r"\*/\s+([@A-Z][^;]*);", line)) and not found[1].startswith("NOP"):
            jump = re.search(r"BRA.*\((\.L_\w+)\)", line)
            if jump and (start := labels.get(jump[1])) is not None and start < len(instructions):
                loops[start] = range(start, len(instructions))
            instructions.append(found[1])
    with_products = [loop for loop in loops.values() if any("MMA" in instructions[k] for k in loop)]
    main = max(with_products or loops.values(), key=len, default=None)
    looped = {position for loop in loops.values() for position in loop}
    weighted = len(instructions) + (UNKNOWN_PASSES - 1) * len(looped)
    return Compiled(
        digest(instructions), Work([], weighted, len(main) if main else None, len(instructions))
    )


def compile_kernel(function: Any, launch: Launch) -> Compiled:
    """Raises CompileError with the reason."""
    import triton

    try:
        kernel = triton.compile(_source(function, launch), _target(), launch.options)
        with tempfile.TemporaryDirectory(prefix="autoselect-") as scratch:
            (cubin := Path(scratch, "kernel.cubin")).write_bytes(kernel.asm["cubin"])
            command = [str(triton_internals.nvidia_tool("nvdisasm")), "-c", str(cubin)]
            sass = subprocess.check_output(command, text=True, timeout=TIMEOUT_S)
    except Exception as error:
        raise CompileError(summary(error)) from error
    return read_sass(sass)
