"""Where a user's kernel runs: on a device, or in Triton's interpreter."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from autoselect.backends import ACCELERATOR_TYPES, backend_for
from autoselect.backends.cpu import host
from autoselect.backends.layout import layout_of
from autoselect.backends.protocol import Stopwatch, default_settings
from autoselect.backends.triton_backend import TritonBackend, triton_release
from autoselect.core import budget
from autoselect.core.digest import digest
from autoselect.core.dtypes import dtype_name
from autoselect.core.errors import CompileError, UnsupportedError
from autoselect.core.triton_internals import fuses_floats, is_interpreted
from autoselect.formula import tree
from autoselect.formula.evaluation import evaluate
from autoselect.formula.program import Input, Program
from autoselect.formula.tree import Node

# Called as launch(kernel, warmup), on the sandbox's copies.
Launch = Callable[[Any, bool], Any]


class Device:
    untimed: str | None = None

    def __init__(self, backend: TritonBackend) -> None:
        self._backend = backend
        self.model, self.identity = backend.model(), backend.identity
        self.toolchain, self.free_bytes = backend.toolchain, backend.free_bytes
        self.synchronise, self.is_capturing = backend.synchronise, backend.is_capturing
        self.library_function, self.can_read = backend.library_function, backend.can_read
        self.computes_in_half, self.stopwatch = backend.computes_in_half, backend.stopwatch
        self.kept, self.start_thread = backend.kept, backend.start_thread

    def trace(self, kernel: Any, launch: Launch) -> None:
        """Show a kernel its dtypes."""
        with budget.compiling():
            launch(kernel, True)

    def fuses(self, options: Mapping[str, Any]) -> bool:
        """Whether a launch with these options lets a product be contracted into an addition."""
        return not self._backend.unfused or fuses_floats(options.get("enable_fp_fusion"))

    def machine_code(self, kernel: Any, launch: Launch, source: str) -> str:
        try:
            with budget.compiling():
                return self._backend.machine_code(launch(kernel, True))
        except Exception as error:
            raise CompileError(self._backend.explain(error)) from error

    def compute(self, formula: Node, operands: Sequence[torch.Tensor], fuses: bool) -> torch.Tensor:
        if not fuses:  # One fence forbids it in the whole kernel.
            formula = tree.node("fence", formula.dtype, [formula])
        placed = [operand.to(self._backend.device) for operand in operands]
        layout = layout_of(placed)
        inputs = tuple(Input(dtype_name(operand.dtype)) for operand in placed)
        [kernel] = self._backend.compile([Program(formula, inputs)])
        assert not isinstance(kernel, Exception)
        out = layout.empty(getattr(torch, formula.dtype), self._backend.device)
        kernel.bind(layout, default_settings(self._backend.launch_space(layout)))(out, *placed)
        return out.cpu()


class Interpreter:
    """Its model is in the key, so what is decided here is never used on a device."""

    untimed: str | None = "the interpreter's times say nothing about a device"
    stopwatch: Stopwatch | None = None
    model = "Triton interpreter"
    free_bytes = staticmethod(host.free_bytes)

    def compute(self, formula: Node, operands: Sequence[torch.Tensor], fuses: bool) -> torch.Tensor:
        """By emulation, since the interpreter's own bfloat16 arithmetic is wrong."""
        return evaluate(formula, operands)

    def fuses(self, options: Mapping[str, Any]) -> bool:
        return False

    def toolchain(self) -> dict[str, str]:
        return {"torch": str(torch.__version__), "triton": triton_release()}

    def identity(self) -> str:
        return "cpu"

    def start_thread(self) -> None:
        """There is no device to choose."""

    def synchronise(self) -> None:
        """It runs in the calling thread."""

    def is_capturing(self) -> bool:
        return False

    def kept(self, code: object, make: Callable[[], Any]) -> Any:
        return make()

    def can_read(self, tensor: torch.Tensor) -> bool:
        return True

    def computes_in_half(self, program: Program) -> bool:
        return False

    def library_function(self, name: str) -> Any:
        raise UnsupportedError(f"the interpreter cannot call the library's {name}")

    def machine_code(self, kernel: Any, launch: Launch, source: str) -> str:
        return digest(source)

    def trace(self, kernel: Any, launch: Launch) -> None:
        launch(kernel, False)


def device_for(jit: Any, tensors: Sequence[torch.Tensor]) -> Device | Interpreter | None:
    if is_interpreted(jit):
        return Interpreter()
    device = next((x.device for x in tensors if x.device.type in ACCELERATOR_TYPES), None)
    backend = device and backend_for(device)
    return Device(backend) if isinstance(backend, TritonBackend) else None
