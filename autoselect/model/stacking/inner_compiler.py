"""The compiler that is stacked on."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import SymFloat, fx

from autoselect.core import torch_internals
from autoselect.model.options import Compiler
from autoselect.region import graph


class InnerCompiler:
    def __init__(self, compiler: Compiler, options: dict[str, Any]) -> None:
        self._compiler, self._options = compiler, options
        function = getattr(compiler, "func", compiler)  # Of a partial.
        own_name = getattr(function, "__name__", type(function).__name__)
        self.name = compiler if isinstance(compiler, str) else str(own_name)
        #: Its options may change the code that there is to beat.
        self.description = ", ".join([self.name, *(f"{n}={options[n]}" for n in sorted(options))])

    def compile(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        # AOTAutograd may write in a symbolic float's value, and cache that code for any other.
        values = map(graph.value, graph.nodes_within(module))
        may_cache = not any(isinstance(value, SymFloat) for value in values)
        return torch_internals.run_backend(self._compiler, module, inputs, self._options, may_cache)
