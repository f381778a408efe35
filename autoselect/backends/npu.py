"""Ascend devices, through triton-ascend and torch_npu."""

import hashlib
import importlib
import os
import re
from contextlib import suppress
from typing import Any

import torch

from autoselect.backends import exact_remainder
from autoselect.backends.instructions import A3
from autoselect.backends.layout import Layout
from autoselect.backends.protocol import LaunchSettings, LaunchSpace
from autoselect.backends.triton_backend import TritonBackend
from autoselect.core import triton_internals
from autoselect.core.errors import CompileError, ToolchainError, UnsupportedError, summary
from autoselect.formula.program import Program
from autoselect.formula.tree import Node

UNIFIED_BUFFER_KIB = 192
OVERFLOW = "the block overflows the Unified Buffer"
# 4096 fits the Unified Buffer for every published formulation; the limit lies between these.
BLOCKS = (4096, 1024, 2048, 8192, 16384, 32768)
_SMALLEST_BLOCK = 256
# NCHW, ND and NCDHW. Others, such as FRACTAL_NZ, are private layouts that strides do not describe.
_PLAIN_FORMATS = (0, 2, 30)
# `extra.libdevice` holds empty stubs here, and newer releases rename `ascend` to `cann`.
_LIBRARIES = ("extra.cann.libdevice", "extra.ascend.libdevice", "math")


def ascend_library_function(name: str) -> Any:
    if name == "fmod":
        return exact_remainder.fmod
    for library in _LIBRARIES:
        with suppress(ImportError, AttributeError):
            return getattr(importlib.import_module(f"triton.language.{library}"), name)
    raise UnsupportedError(f"triton-ascend has no {name}")


def explain_ascend_failure(error: Exception) -> str:
    if needed := re.findall(r"ub overflow, requires (\d+) bits", str(error)):
        return f"{OVERFLOW}: it needs {int(needed[-1]) // 8192} KiB of {UNIFIED_BUFFER_KIB}"
    # Without CANN every run has these lines, whatever else went wrong.
    causes = re.sub(
        r".*(Cannot find hivmc|hivmc --version|detect hivmc|to run BiSheng).*\n?", "", str(error)
    )
    causes = re.sub(r"loc\(.*?\): ", "", causes)
    return summary(error if causes == str(error) else CompileError(causes))


def _needs_float32(node: Node) -> bool:
    if node.op == "library":  # It lacks bfloat16, and has log10 in float32 alone.
        return node.dtype == "bfloat16" or (node.dtype == "float16" and node.value == "log10")
    # These would compile to a narrowing that rounds to a float16, not to a whole number.
    return node.op in ("floor", "ceil") and node.dtype == "float16"


def runs_in_half_on_ascend(program: Program) -> bool:
    return not any(map(_needs_float32, program.nodes))


class NpuBackend(TritonBackend):
    kind = "npu"
    instructions = A3

    def __init__(self, device: torch.device) -> None:
        import torch_npu

        if not triton_internals.has_ascend_backend():
            raise ToolchainError(
                "the installed Triton has no Ascend backend. Run `autoselect doctor` for the fix"
            )
        super().__init__(device, torch_npu.npu)
        self._torch_npu = torch_npu
        self._vector_cores = triton_internals.ascend_vector_cores(self.device.index)

    def identity(self) -> str:
        visible = os.environ.get("ASCEND_RT_VISIBLE_DEVICES", "").split(",")
        index = self.device.index
        return f"npu-{visible[index].strip() if visible[0] and index < len(visible) else index}"

    def toolchain(self) -> dict[str, str]:
        torch_npu = self._torch_npu
        return super().toolchain() | {
            "torch_npu": str(torch_npu.__version__),
            # Triton's own cache key leaves CANN out, though its last stage is CANN's.
            "cann": str(torch_npu.npu.utils.get_cann_version("CANN")),
            "overflow": "inf" if torch_npu.npu.utils.is_support_inf_nan() else "saturates",
        }

    def computes_in_half(self, program: Program) -> bool:
        return runs_in_half_on_ascend(program)

    def launch_space(self, layout: Layout) -> LaunchSpace:
        cores = self._vector_cores
        return {
            "block": BLOCKS,
            "programs": list(dict.fromkeys(max(cores // part, 1) for part in (1, 2, 4))),
            "multibuffer": [1, 0],
        }

    def options(self, settings: LaunchSettings) -> dict[str, Any]:
        return {"multibuffer": bool(settings["multibuffer"])}

    def programs(self, tiles: int, settings: LaunchSettings) -> int:
        """At most one per vector core: larger grids raise, or run program 0 again."""
        return min(tiles, settings["programs"])

    def library_function(self, name: str) -> Any:
        return ascend_library_function(name)

    def machine_code(self, compiled: Any) -> str:
        return hashlib.sha256(compiled.kernel).hexdigest()

    def explain(self, error: Exception) -> str:
        return explain_ascend_failure(error)

    def may_halve(self, block: int, error: Exception) -> bool:
        """Only from the default down. A larger block that overflows is just a losing setting."""
        return _SMALLEST_BLOCK < block <= BLOCKS[0] and "ub overflow" in str(error)

    def can_read(self, tensor: torch.Tensor) -> bool:
        return int(self._torch_npu.get_npu_format(tensor)) in _PLAIN_FORMATS
