"""Where a user's kernel runs: on a device, or in Triton's interpreter."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from autoselect.backends import ACCELERATOR_TYPES, backend_for
from autoselect.backends.instructions import A3
from autoselect.backends.layout import layout_of
from autoselect.backends.protocol import Device, default_settings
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


class Accelerator:
    untimed: str | None = None

    def __init__(self, backend: TritonBackend) -> None:
        self.device = backend
        self.kept, self.library_function = backend.kept, backend.library_function

    def trace(self, kernel: Any, launch: Launch) -> None:
        """Show a kernel its dtypes."""
        with budget.compiling():
            launch(kernel, True)

    def fuses(self, options: Mapping[str, Any]) -> bool:
        """Whether a launch with these options lets a product be contracted into an addition."""
        return not self.device.unfused or fuses_floats(options.get("enable_fp_fusion"))

    def machine_code(self, kernel: Any, launch: Launch, source: str) -> str:
        try:
            with budget.compiling():
                return self.device.machine_code(launch(kernel, True))
        except Exception as error:
            raise CompileError(self.device.explain(error)) from error

    def compute(self, formula: Node, operands: Sequence[torch.Tensor], fuses: bool) -> torch.Tensor:
        if not fuses:  # One fence forbids it in the whole kernel.
            formula = tree.node("fence", formula.dtype, [formula])
        placed = [operand.to(self.device.device) for operand in operands]
        layout = layout_of(placed)
        inputs = tuple(Input(dtype_name(operand.dtype)) for operand in placed)
        [kernel] = self.device.compile([Program(formula, inputs)])
        assert not isinstance(kernel, Exception)
        out = layout.empty(getattr(torch, formula.dtype), self.device.device)
        kernel.bind(layout, default_settings(self.device.launch_space(layout)))(out, *placed)
        return out.cpu()


class Interpreter(Device):
    """Its model is in the key, so what is decided here is never used on a device."""

    instructions = A3  # The main target's, and it has no instruction that the interpreter lacks.
    untimed: str | None = "the interpreter's times say nothing about a device"

    @property
    def device(self) -> Device:
        return self

    def model(self) -> str:
        return "Triton interpreter"

    def compute(self, formula: Node, operands: Sequence[torch.Tensor], fuses: bool) -> torch.Tensor:
        """By emulation, since the interpreter's own bfloat16 arithmetic is wrong."""
        return evaluate(formula, operands)

    def fuses(self, options: Mapping[str, Any]) -> bool:
        return False

    def toolchain(self) -> dict[str, str]:
        return {"torch": str(torch.__version__), "triton": triton_release()}

    def kept(self, code: object, make: Callable[[], Any]) -> Any:
        return make()

    def library_function(self, name: str) -> Any:
        raise UnsupportedError(f"the interpreter cannot call the library's {name}")

    def machine_code(self, kernel: Any, launch: Launch, source: str) -> str:
        return digest(source)

    def trace(self, kernel: Any, launch: Launch) -> None:
        launch(kernel, False)


def target_for(jit: Any, tensors: Sequence[torch.Tensor]) -> Accelerator | Interpreter | None:
    if is_interpreted(jit):
        return Interpreter()
    device = next((x.device for x in tensors if x.device.type in ACCELERATOR_TYPES), None)
    backend = device and backend_for(device)
    return Accelerator(backend) if isinstance(backend, TritonBackend) else None
