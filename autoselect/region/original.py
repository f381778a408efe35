"""The torch calls that the user wrote at one place. They, not our reading, say what is right."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from autoselect.catalogue.definition import Definition
from autoselect.core.digest import digest
from autoselect.core.dtypes import FLOATS, dtype_name
from autoselect.precision.steps import AfterStep, as_it_is
from autoselect.region import graph


def as_module(
    operands: Sequence[fx.Node], steps: Sequence[fx.Node], results: Sequence[fx.Node]
) -> fx.GraphModule:
    """A copy of these steps. Several results are returned as a tuple."""
    own = fx.Graph()
    copies = {operand: own.placeholder(f"x{k}") for k, operand in enumerate(operands)}
    for step in steps:
        arguments: Any = fx.map_arg((step.args, step.kwargs), copies.__getitem__)
        copies[step] = own.create_node(step.op, step.target, *arguments)
    for node, copy in copies.items():
        copy.meta = dict(node.meta)
    own.output(tuple(map(copies.__getitem__, results)) if results[1:] else copies[results[0]])
    return fx.GraphModule(torch.nn.Module(), own)


def _widened_call(args: Sequence[Any], keywords: dict[str, Any]) -> tuple[Any, Any]:
    """A `dtype` argument, as softmax has, only casts the input. The step itself is in float64."""
    dtypes = (x for x in (*args, *keywords.values()) if isinstance(x, torch.dtype))
    asked = next(dtypes, None)
    if asked is None or not asked.is_floating_point:
        return args, keywords
    first = args[0] if args else keywords["input"]
    swaps = {id(asked): torch.float64, id(first): first.to(asked).double()}
    return fx.node.map_aggregate((args, keywords), lambda x: swaps.get(id(x), x))


class TracedCode:
    def __init__(self, module: fx.GraphModule) -> None:
        """`module` is one that `as_module` made, and is ours from now on."""
        self.run = module.forward
        self.digest = digest(module.code)
        *nodes, self._output = module.graph.nodes
        self._operands = [node for node in nodes if node.op == "placeholder"]
        steps = nodes[len(self._operands) :]
        self._steps = [(step, dtype_name(graph.value(step).dtype)) for step in steps]
        self._casts = {step for step in steps if graph.is_float_cast(step)}
        for node in nodes:  # It would keep Dynamo's fake tensors alive.
            node.meta = {}

    @property
    def rounding_steps(self) -> list[int]:
        return [number for number, (_, dtype) in enumerate(self._steps) if dtype in FLOATS]

    def in_float64(self, operands: Sequence[Any], after: AfterStep = as_it_is) -> Any:
        values = dict(zip(self._operands, operands, strict=True))
        for number, (step, dtype) in enumerate(self._steps):
            given: Any = fx.map_arg((step.args, step.kwargs), values.__getitem__)
            args, keywords = given
            function: Any = step.target
            if step.op == "call_method":
                function = getattr(torch.Tensor, function)
            if step not in self._casts:
                args, keywords = _widened_call(args, keywords)
            result = function(*args, **keywords)
            values[step] = after(number, result.double(), dtype) if dtype in FLOATS else result
        return fx.map_arg(self._output.args[0], values.__getitem__)


class OpCode:
    """In the place of traced code, for a call of `ops.*`: one step, which is torch's op."""

    rounding_steps = (0,)

    def __init__(self, op: Definition, dtype: str) -> None:
        self.run, self.digest, self._dtype = op.incumbent, repr(op.constants), dtype

    def in_float64(self, operands: Sequence[Any], after: AfterStep = as_it_is) -> torch.Tensor:
        return after(0, self.run(*operands), self._dtype)
