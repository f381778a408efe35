"""What the CUDA and NPU backends share: building and launching generated Triton kernels."""

import functools
from abc import abstractmethod
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from importlib import metadata
from typing import Any, ClassVar

import torch
import triton
import triton.language as tl

from autoselect.backends import triton_source
from autoselect.backends.layout import Layout
from autoselect.backends.protocol import (
    Backend,
    Kernel,
    Launch,
    LaunchSettings,
)
from autoselect.backends.stopwatch import FLUSH_BYTES, EventStopwatch
from autoselect.backends.triton_source import Tile
from autoselect.core import budget
from autoselect.core.digest import digest
from autoselect.core.dtypes import HALVES
from autoselect.core.errors import CompileError, summary
from autoselect.core.triton_internals import has_ascend_backend, is_interpreted
from autoselect.formula.fingerprint import jit_digest
from autoselect.formula.program import SUMS, Extent, Input, Program

# Triton specialises a kernel on whether each pointer is a multiple of this.
_ALIGNMENT = 16


@functools.cache
def triton_release() -> str:
    """The distribution's, since `triton.__version__` is still 3.2.0 in triton-ascend 3.2.1."""
    distribution = "triton-ascend" if has_ascend_backend() else "triton"
    with suppress(metadata.PackageNotFoundError):  # A fork, under a name of its own.
        return metadata.version(distribution)
    return str(triton.__version__)


def jit_kernel(program: Program, tile: Tile, library_function: Callable[[str], Any]) -> Any:
    names = {"tl": tl, **triton_source.called_variants(program)}
    names |= {f"library_{n}": library_function(n) for n in triton_source.library_names(program)}
    source = triton_source.kernel_source(program, tile)
    return triton.jit(triton_source.define(source, triton_source.KERNEL_NAME, names))


def _called_digest(program: Program) -> str:
    return digest(*map(jit_digest, triton_source.called_variants(program).values()))


def _rounds_between_steps(program: Program) -> bool:
    """A cast to 16 bits is no fence: LLVM narrows the steps around it, and then contracts them."""
    steps = [node for node in program.nodes if node.op != "results"]
    narrowed = (arg.op == "cast" and arg.dtype in HALVES for node in steps for arg in node.args)
    return any(node.op == "fence" for node in steps) or any(narrowed)


def _adding_up(launch: Launch, extents: Sequence[Extent], tile: Tile, layout: Layout) -> Launch:
    """torch adds up the tiles' sums. Atomic additions would come in another order each time."""
    shapes = {k: tile.partial_sums(layout, e) for k, e in enumerate(extents) if e in SUMS}
    elements = layout.elements

    def run(*operands: Any) -> None:
        partial = {k: operands[k].new_empty(shape) for k, shape in shapes.items()}
        launch(*(partial.get(k, x) for k, x in enumerate(operands)))
        for k, sums in partial.items():
            total = torch.sum(sums, 0, out=operands[k].as_strided(sums.shape[1:], (1,)))
            if extents[k] == "mean":
                total.div_(elements)

    return run


class TritonKernel:
    def __init__(self, backend: "TritonBackend", program: Program) -> None:
        self._backend = backend
        self._program = program
        self._functions: dict[Tile, Any] = {}
        self._blocks: dict[Tile, int] = {}

    def function(self, tile: Tile) -> Any:
        if tile not in self._functions:
            backend, program = self._backend, self._program
            code = triton_source.kernel_source(program, tile), _called_digest(program)
            self._functions[tile] = backend.kept(
                code, lambda: jit_kernel(program, tile, backend.library_function)
            )
        return self._functions[tile]

    def _options(self, settings: LaunchSettings) -> dict[str, Any]:
        unfused = self._backend.unfused if _rounds_between_steps(self._program) else {}
        return self._backend.options(settings) | unfused

    def _compile(self, tile: Tile, layout: Layout, settings: LaunchSettings) -> Any:
        function = self.function(tile)
        if is_interpreted(function):
            return None
        program = self._program
        outputs = [
            Input("float32" if layout.stored(extent) in SUMS else dtype)
            for dtype, extent in zip(program.output_dtypes, program.output_extents, strict=True)
        ]
        operands = [
            0.5 if access == "number" else getattr(torch, dtype)
            for dtype, access in [*outputs, *program.inputs]
        ]
        sizes, options = triton_source.size_arguments(layout), self._options(settings)
        with self._backend.as_current(), budget.compiling():
            return function.warmup(*operands, *sizes, grid=(1,), **options)

    def _fitted(self, layout: Layout, settings: LaunchSettings) -> tuple[Tile, Any]:
        """The tile and its compiled kernel. A long formula may get a smaller block than was set."""
        if not set(self._program.extents) & set(SUMS):  # Then one kernel serves both.
            layout = replace(layout, keeps_terms=False)
        asked = triton_source.tile_for(layout, settings["block"])
        block = self._blocks.get(asked, settings["block"])
        while True:
            tile = triton_source.tile_for(layout, block)
            try:
                return tile, self._compile(tile, layout, settings)
            except Exception as error:
                if not self._backend.may_halve(block, error):
                    raise CompileError(self._backend.explain(error)) from error
                block = self._blocks[asked] = block // 2

    def compiled(self, layout: Layout, settings: LaunchSettings) -> Any:
        """Compiled for aligned pointers, through the same path as a launch. None if interpreted."""
        return self._fitted(layout, settings)[1]

    def machine_code(self, layout: Layout, settings: LaunchSettings) -> str:
        return self._backend.machine_code(self.compiled(layout, settings))

    def bind(self, layout: Layout, settings: LaunchSettings) -> Launch:
        backend, (tile, compiled) = self._backend, self._fitted(layout, settings)
        grid = (backend.programs(tile.count(layout), settings), 1, 1)
        sizes, options = triton_source.size_arguments(layout), self._options(settings)
        through_jit = self.function(tile)[grid]
        options = {} if compiled is None else options  # The interpreter has no use for them.
        api, index = backend.api, backend.device.index
        with backend.as_current(), budget.compiling():  # Triton builds a launcher in C.
            direct = None if compiled is None else compiled[grid]
        has_numbers = "number" in layout.accesses

        def launch(*operands: Any) -> None:
            if api.current_device() != index:
                with api.device(index):
                    return launch(*operands)
            addresses = 0
            for operand in operands:
                addresses |= operand.data_ptr() if isinstance(operand, torch.Tensor) else 0
            if has_numbers:  # Triton would specialise on an int.
                operands = tuple(x if isinstance(x, torch.Tensor) else float(x) for x in operands)
            # Sizes are fixed, so alignment is all that Triton's argument binding could discover.
            if direct is not None and addresses % _ALIGNMENT == 0:
                direct(*operands, *sizes)
            else:
                through_jit(*operands, *sizes, **options)
            return None

        extents = list(map(layout.stored, self._program.output_extents))
        return _adding_up(launch, extents, tile, layout) if set(extents) & set(SUMS) else launch


class TritonBackend(Backend):
    timed_elements = 2**26
    #: The launch options under which no product is contracted into an addition.
    unfused: ClassVar[dict[str, Any]] = {}

    def __init__(self, device: torch.device, api: Any) -> None:
        """`api` is torch.cuda or torch.npu, which mirror each other."""
        self.api = api
        index = api.current_device() if device.index is None else device.index
        self.device = torch.device(device.type, index)
        self.stopwatch = EventStopwatch(api, self.device)
        self._kept: dict[Hashable, Any] = {}

    def kept(self, code: Hashable, make: Callable[[], Any]) -> Any:
        """The one jit function for `code`, made at first use. Launch no other that we generate.

        Triton unloads a kernel when its jit function is collected. A captured graph may still
        replay a winner then, and a loser may be collected in the middle of a capture. So, as with
        `triton.autotune`, all live as long as the process, and equal code is loaded only once.
        """
        if code not in self._kept:
            self._kept.setdefault(code, make())  # Another thread may have been first.
        return self._kept[code]

    @abstractmethod
    def identity(self) -> str: ...

    @abstractmethod
    def options(self, settings: LaunchSettings) -> dict[str, Any]:
        """The keyword arguments of a launch."""

    @abstractmethod
    def programs(self, tiles: int, settings: LaunchSettings) -> int:
        """The size of the grid."""

    @abstractmethod
    def library_function(self, name: str) -> Any: ...

    @abstractmethod
    def machine_code(self, compiled: Any) -> str: ...

    def explain(self, error: Exception) -> str:
        return summary(error)

    def may_halve(self, block: int, error: Exception) -> bool:
        """Whether a block that failed to compile is to be tried at half the size."""
        return False

    def model(self) -> str:
        return str(self.api.get_device_name(self.device.index))

    def toolchain(self) -> dict[str, str]:
        return {"torch": str(torch.__version__), "triton": triton_release()}

    def source(self, program: Program) -> str:
        for name in triton_source.library_names(program):
            self.library_function(name)
        tiles = [Tile(2), Tile(2, 2), Tile(2, 1, stacks=1, in_passes=program.reduces)]
        templates = [triton_source.kernel_source(program, tile) for tile in tiles]
        return "\n".join([*templates, _called_digest(program)])

    def compile(self, programs: Sequence[Program]) -> list[Kernel | Exception]:
        """Triton compiles per tile, so the work is done when machine code is first asked for."""
        return [TritonKernel(self, program) for program in programs]

    def compile_settings(self, settings: LaunchSettings) -> dict[str, int]:
        return {"block": settings["block"], **self.options(settings)}

    def free_bytes(self) -> int:
        free, _ = self.api.mem_get_info(self.device.index)
        held = self.api.memory_reserved(self.device) - self.api.memory_allocated(self.device)
        return max(int(free + held) - FLUSH_BYTES, 0)

    def as_current(self) -> AbstractContextManager[object]:
        current: AbstractContextManager[object] = self.api.device(self.device)
        return current

    def start_thread(self) -> None:
        self.api.set_device(self.device)

    def synchronise(self) -> None:
        self.api.synchronize(self.device)

    def is_capturing(self) -> bool:
        return bool(self.api.is_current_stream_capturing())
