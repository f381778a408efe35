"""The CPU behind the backend protocol."""

import ctypes
import platform
import struct
from collections.abc import Sequence

import torch

from autoselect.backends import host
from autoselect.backends.cpu import openmp
from autoselect.backends.cpu.compiler import Compiler
from autoselect.backends.cpu.pieces import pieces_of
from autoselect.backends.cpu.source import DRIVER, kernel_template
from autoselect.backends.layout import Layout
from autoselect.backends.native import extension
from autoselect.backends.native.launch import CFunction, CLaunch
from autoselect.backends.protocol import (
    Backend,
    Kernel,
    Launch,
    LaunchSettings,
    LaunchSpace,
)
from autoselect.core import settings
from autoselect.core.digest import digest
from autoselect.core.dtypes import FLOATS
from autoselect.formula.program import Program

# Below this, waking a thread costs more than the work, and is not even tried.
_ELEMENTS_PER_THREAD = 2**11
_THREADED_BY_DEFAULT = 2**15
# Above this one thread wins only while another core is held up, and that passes.
_ALWAYS_THREADED = 2**17
# Above this an output may be fresh pages, because glibc recycles only smaller blocks.
_HUGE_PAGES_ABOVE = 2**22
# Above this an output outgrows a core's own cache. Fetching it ahead helps on some processors.
_PREFETCH_ABOVE = 2**18
# Up to this no output is large enough to be streamed.
_STREAMING_ABOVE = 2**21


class CpuKernel:
    def __init__(self, program: Program, body: str, function: CFunction, driver: CFunction) -> None:
        self._program = program
        self._body = body
        self._function = function
        self._driver = ctypes.cast(driver, ctypes.c_void_p).value

    def machine_code(self, layout: Layout, settings: LaunchSettings) -> str:
        return digest(self._body)

    def bind(self, layout: Layout, settings: LaunchSettings) -> Launch:
        extents = list(map(layout.stored, self._program.output_extents))
        outputs = zip(self._program.output_dtypes, extents, strict=True)
        sizes = [FLOATS[dtype].size if extent == "elements" else 0 for dtype, extent in outputs]
        *pieces, sum_counts = pieces_of(layout, extents)
        # A smaller output would stay in the cache for the next op, which a race cannot see.
        outgrows_cache = 2 * layout.elements * sum(sizes) >= host.largest_cache_bytes()
        streaming = outgrows_cache and settings.get("streaming", 0)
        fields = [
            *(layout.rows, layout.columns, layout.reduces, settings["threads"]),
            *(sizes[0] and settings.get("huge_pages", 0), streaming, settings.get("prefetch", 0)),
            *(len(sizes), len(layout.accesses), *pieces),
            *(openmp.entry_points() or (0, 0, 0)),
            self._driver,
            *sizes,
            *sum_counts,
            *(number for level in layout.levels for number in (level.size, *level.strides)),
        ]
        operands = "".join("d" if access == "number" else "P" for access in layout.accesses)
        slots = "P" * len(sizes) + operands
        return CLaunch(self._function, struct.pack(f"{len(fields)}q", *fields), slots)


class CpuBackend(Backend):
    device = torch.device("cpu")
    timed_elements = 2**24
    has_lookup = True
    launch_is_certain = True

    def __init__(self) -> None:
        self._model, self._features = host.processor()
        self._compiler = Compiler(self._features)
        self._threaded = openmp.entry_points() is not None

    def model(self) -> str:
        return self._model

    def toolchain(self) -> dict[str, str]:
        return {
            "torch": str(torch.__version__),
            "compiler": self._compiler.version,
            "instructions": digest(self._features),
            "build": self._compiler.digest,
            # On small tensors this decides the race.
            "launch": "python" if extension.load() else "native",
            "threads": str(torch.get_num_threads()),
        }

    def source(self, program: Program) -> str:
        return kernel_template(program)

    def compile(self, programs: Sequence[Program]) -> list[Kernel | Exception]:
        bodies = [kernel_template(program) for program in programs]
        cache_dir = settings.current().cache_dir
        *built, driver = self._compiler.functions([*bodies, DRIVER], cache_dir)
        if isinstance(driver, Exception):
            return [driver] * len(programs)
        return [
            each if isinstance(each, Exception) else CpuKernel(program, body, each, driver)
            for program, body, each in zip(programs, bodies, built, strict=True)
        ]

    def launch_space(self, layout: Layout) -> LaunchSpace:
        # A bucket's sizes must agree on the space, so limits are compared from below.
        elements = layout.elements
        threads = torch.get_num_threads() if self._threaded else 1
        # Part of the pool is not offered: OpenMP would end the idle threads, and torch's next op
        # would start them again.
        if threads == 1 or elements <= _ELEMENTS_PER_THREAD:
            space = {"threads": [1]}
        elif elements > _ALWAYS_THREADED:
            space = {"threads": [threads]}
        else:
            space = {"threads": [threads, 1] if elements > _THREADED_BY_DEFAULT else [1, threads]}
        if _PREFETCH_ABOVE < elements <= _HUGE_PAGES_ABOVE and not layout.reduces:
            space["prefetch"] = [0, 1]
        if elements > _HUGE_PAGES_ABOVE:
            space["huge_pages"] = [1, 0]
        if elements > _STREAMING_ABOVE and platform.machine() == "x86_64":
            space["streaming"] = [0, 1]
        return space
