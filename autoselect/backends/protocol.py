"""What a backend provides. `contract.py` checks an implementation against it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol

import torch

from autoselect.backends import host
from autoselect.backends.instructions import CPU, InstructionSet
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


class Device(ABC):
    """Where candidates run. The defaults are those of the host's own processor."""

    #: None where the host does the work, so that wall time is all there is.
    stopwatch: Stopwatch | None = None
    instructions: InstructionSet = CPU

    @abstractmethod
    def model(self) -> str:
        """The kind of device. Decisions are shared between devices of one model."""

    @abstractmethod
    def toolchain(self) -> dict[str, str]:
        """Everything else that can change a result or a time."""

    def identity(self) -> str:
        """This very device, so that two processes do not time on it at once."""
        return "cpu"

    def computes_in_half(self, program: Program) -> bool:
        return False

    def can_read(self, tensor: torch.Tensor) -> bool:
        """False for storage that a raw pointer would misread."""
        return True

    def free_bytes(self) -> int:
        """What tuning may use, once the stopwatch has had its share."""
        return host.free_bytes()

    def as_current(self) -> AbstractContextManager[object]:
        """Inside it, a launch pays for no switch of device."""
        return nullcontext()

    def start_thread(self) -> None:  # noqa: B027
        """A thread of the compile pool calls it first, so that it touches no other device."""

    def synchronise(self) -> None:  # noqa: B027
        """Waits for what has been launched."""

    def is_capturing(self) -> bool:
        return False


class Backend(Device):
    device: torch.device
    #: torch's name for its type of device.
    kind = "cpu"
    #: Larger tensors are timed on a part of this many elements.
    timed_elements: int
    #: Whether 16-bit inputs may be looked up in a table of results.
    has_lookup = False
    #: Whether a bound kernel suits every tensor of the same shape, strides and dtype.
    launch_is_certain = False

    @abstractmethod
    def source(self, program: Program) -> str:
        """The generated code; raises UnsupportedError where there can be none."""

    @abstractmethod
    def compile(self, programs: Sequence[Program]) -> list[Kernel | Exception]: ...

    @abstractmethod
    def launch_space(self, layout: Layout) -> LaunchSpace: ...

    def compile_settings(self, settings: LaunchSettings) -> dict[str, int]:
        """Those of the settings that change the compiled code, and so need a verdict each."""
        return {}
