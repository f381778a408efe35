"""What a backend provides. `contract.py` checks an implementation against it."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

import torch

from autoselect.backends.layout import Layout
from autoselect.formula.program import Program

LaunchSettings = Mapping[str, int]
# The values that each setting may take, its default first.
LaunchSpace = Mapping[str, Sequence[int]]
# Called as launch(*outputs, *operands).
Launch = Callable[..., object]
# Runs a call once, with a cold cache, and gives the seconds that it kept the device busy.
Stopwatch = Callable[[Callable[[], object]], float]


def default_settings(space: LaunchSpace) -> dict[str, int]:
    return {name: values[0] for name, values in space.items()}


def fits(settings: LaunchSettings, space: LaunchSpace) -> bool:
    return settings.keys() == space.keys() and all(settings[n] in space[n] for n in space)


class Kernel(Protocol):
    def bind(self, layout: Layout, settings: LaunchSettings) -> Launch:
        """Ready to launch; raises if these settings cannot be compiled."""

    def machine_code(self, layout: Layout, settings: LaunchSettings) -> str:
        """A digest that two kernels share only if they are the same program."""


class Device(Protocol):
    """What a race needs of the place where it runs."""

    #: None where the host does the work, so that wall time is all there is.
    stopwatch: Stopwatch | None

    def identity(self) -> str:
        """This very device, so that two processes do not time on it at once."""

    def start_thread(self) -> None:
        """A thread of the compile pool calls it first, so that it touches no other device."""

    def synchronise(self) -> None: ...


class Backend(Device, Protocol):
    device: torch.device
    #: Larger tensors are timed on a part of this many elements.
    timed_elements: int
    #: Whether 16-bit inputs may be looked up in a table of results.
    has_lookup: bool
    #: Whether a bound kernel suits every tensor of the same shape, strides and dtype.
    launch_is_certain: bool

    def model(self) -> str:
        """The kind of device. Decisions are shared between devices of one model."""

    def toolchain(self) -> dict[str, str]:
        """Everything else that can change a result or a time."""

    def computes_in_half(self, program: Program) -> bool: ...

    def source(self, program: Program) -> str:
        """The generated code; raises UnsupportedError where there can be none."""

    def compile(self, programs: Sequence[Program]) -> list[Kernel | Exception]: ...

    def launch_space(self, layout: Layout) -> LaunchSpace: ...

    def compile_settings(self, settings: LaunchSettings) -> dict[str, int]:
        """Those of the settings that change the compiled code, and so need a verdict each."""

    def can_read(self, tensor: torch.Tensor) -> bool:
        """False for storage that a raw pointer would misread."""

    def free_bytes(self) -> int:
        """What tuning may use, once the stopwatch has had its share."""

    def as_current(self) -> AbstractContextManager[object]:
        """Inside it, a launch pays for no switch of device."""

    def is_capturing(self) -> bool: ...
