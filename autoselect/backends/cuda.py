"""NVIDIA GPUs, through stock Triton."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch
import triton
from triton.language.extra import libdevice

from autoselect.backends.instructions import NVIDIA
from autoselect.backends.layout import Layout
from autoselect.backends.protocol import Kernel, LaunchSettings, LaunchSpace
from autoselect.backends.triton_backend import TritonBackend
from autoselect.core.digest import digest
from autoselect.core.dtypes import FLOATS, HALVES
from autoselect.formula import primitives, tree
from autoselect.formula.program import Program
from autoselect.formula.tree import Node

_NEEDS_FLOAT32 = (*primitives.FUNCTIONS, "library", "call")
_MAX_GRID = 2**31 - 1


def _negating_by_product(program: Program) -> Program:
    """Older Tritons compute -x as 0 - x, which gives +0 for +0. The product costs no more."""

    def change(node: Node) -> Node:
        if node.op != "neg" or node.dtype not in FLOATS:
            return node
        return tree.apply("mul", node.args[0], -1.0)

    return replace(program, formula=tree.transform(program.formula, change))


def _fusion_is_forbidden() -> bool:
    """TRITON_FORCE_DISABLE_FP_FUSION overrides a launch's own option. Older Tritons lack it."""
    knobs = getattr(triton, "knobs", None)
    return bool(knobs and getattr(knobs.language, "force_disable_fp_fusion", False))


def runs_in_half_on_nvidia(program: Program) -> bool:
    return not any(n.op in _NEEDS_FLOAT32 and n.args[0].dtype in HALVES for n in program.nodes)


class CudaBackend(TritonBackend):
    kind = "cuda"
    instructions = NVIDIA
    unfused: ClassVar[dict[str, Any]] = {"enable_fp_fusion": False}

    def __init__(self, device: torch.device) -> None:
        super().__init__(device, torch.cuda)
        self._properties = self.api.get_device_properties(self.device.index)

    def identity(self) -> str:
        return f"cuda-{getattr(self._properties, 'uuid', self.device.index)}"

    def toolchain(self) -> dict[str, str]:
        fusion = {"fp_fusion": "forbidden"} if _fusion_is_forbidden() else {}
        return super().toolchain() | {"cuda": str(torch.version.cuda), **fusion}

    def computes_in_half(self, program: Program) -> bool:
        return runs_in_half_on_nvidia(program)

    def source(self, program: Program) -> str:
        return super().source(_negating_by_product(program))

    def compile(self, programs: Sequence[Program]) -> list[Kernel | Exception]:
        return super().compile([_negating_by_product(program) for program in programs])

    def launch_space(self, layout: Layout) -> LaunchSpace:
        """`programs_per_core` 0 gives every tile a program of its own."""
        return {
            "block": [1024, 256, 512, 2048, 4096, 8192],
            "warps": [4, 2, 8, 16],
            "programs_per_core": [0, 4, 16],
        }

    def options(self, settings: LaunchSettings) -> dict[str, Any]:
        # Said outright, because Triton's default for fusing is due to change.
        return {"num_warps": settings["warps"], "enable_fp_fusion": True}

    def programs(self, tiles: int, settings: LaunchSettings) -> int:
        limit = settings["programs_per_core"] * int(self._properties.multi_processor_count)
        return min(tiles, limit or _MAX_GRID)

    def library_function(self, name: str) -> Any:
        return getattr(libdevice, name)

    def machine_code(self, compiled: Any) -> str:
        # Source positions differ between programs that are otherwise the same.
        code = re.split(r"^\s*\.(?:file|section)\s", compiled.asm["ptx"], flags=re.M)[0]
        # Only where it is the kernel's name: `add` or `max` is an instruction too.
        name = re.escape(compiled.name)
        code = re.sub(rf"(?<=\.entry ){name}\b|\b{name}(?=_param_\d)", "kernel", code)
        lines = (line.partition("//")[0].strip() for line in code.splitlines())
        return digest([line for line in lines if line and not line.startswith((".loc", "$L__tmp"))])
