"""The torch calls that the user wrote at one site. They, not our reading, say what is right."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import fx

from autoselect.catalogue.definition import Definition
from autoselect.digest import digest
from autoselect.dtypes import FLOATS, dtype_name
from autoselect.region import graph

# A float32 variant is good to a few last places, not to half of one.
_LEAST_NUDGE = 2 * FLOATS["float32"].epsilon


# Given a step's number, its float64 result and its own dtype, it gives what later steps read.
AfterStep = Callable[[int, torch.Tensor, str], torch.Tensor]


@dataclass(frozen=True)
class Nudge:
    """Moves one step's result as far as rounding could. The opposite sign mirrors each move."""

    step: int
    sign: int

    def __call__(self, step: int, result: torch.Tensor, dtype: str) -> torch.Tensor:
        if step != self.step:
            return result
        form, values = FLOATS[dtype], result.detach().numpy()
        directions = np.random.default_rng(step).integers(2, size=values.shape) * 2 - 1
        relative = np.abs(values) * max(form.epsilon / 2, _LEAST_NUDGE)
        distance = np.where(values == 0, 0, np.maximum(relative, form.smallest_subnormal / 2))
        # Behind autograd's back, so that a derivative that reads the result sees the moved one.
        np.add(values, self.sign * directions * distance, out=values, where=np.isfinite(values))
        return result


def as_it_is(step: int, result: torch.Tensor, dtype: str) -> torch.Tensor:
    return result


def nan_unless_exact(step: int, result: torch.Tensor, dtype: str) -> torch.Tensor:
    return result.where(result.to(getattr(torch, dtype)) == result, torch.nan)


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


class SiteCode:
    def __init__(self, module: fx.GraphModule) -> None:
        """`module` is one that `as_module` made, and is ours from now on."""
        self.run = module.forward
        #: Equal only for the same calls with the same arguments.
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
        """On float64 CPU tensors. A cast still rounds, but what follows it is float64 again."""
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
    """In the place of a site's code, for a call of `ops.*`: one step, which is torch's op."""

    rounding_steps = (0,)

    def __init__(self, op: Definition, dtype: str) -> None:
        self.run, self.digest, self._dtype = op.incumbent, repr(op.constants), dtype

    def in_float64(self, operands: Sequence[Any], after: AfterStep = as_it_is) -> torch.Tensor:
        return after(0, self.run(*operands), self._dtype)
