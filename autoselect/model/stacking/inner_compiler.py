"""The compiler that is stacked on."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from autoselect.core import torch_internals
from autoselect.model.options import Compiler


class InnerCompiler:
    def __init__(self, compiler: Compiler, options: dict[str, Any]) -> None:
        self._compiler, self._options = compiler, options
        function = getattr(compiler, "func", compiler)  # Of a partial.
        own_name = getattr(function, "__name__", type(function).__name__)
        self.name = compiler if isinstance(compiler, str) else str(own_name)
        #: Its options may change the code that there is to beat.
        self.description = ", ".join([self.name, *(f"{n}={options[n]}" for n in sorted(options))])

    def compile(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        return torch_internals.run_backend(self._compiler, module, inputs, self._options)
