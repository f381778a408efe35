"""The torch calls that the user wrote at one place. They, not our reading, say what is right."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from autoselect.catalogue.definition import Definition
from autoselect.core.digest import digest
from autoselect.core.dtypes import FLOATS, dtype_name
from autoselect.precision.steps import AfterStep, as_it_is
from autoselect.region import graph
from autoselect.region.readers.composites import LOSSES, loss_arguments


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


def _with_rank(matrix: Any, rank: int) -> Any:
    if not torch.is_tensor(matrix):
        return matrix
    if rank < 2:
        return matrix.reshape([-1] * rank)
    return matrix[(None,) * (rank - 2)]


def _as_matrix(value: torch.Tensor, rows: int, rank: int) -> torch.Tensor:
    """One of no dimensions stays so, since it does not widen what it meets."""
    return value.reshape((rows, -1) if rank or value.numel() > 1 else ())


def _unchanged(x: torch.Tensor) -> torch.Tensor:
    return x


@dataclass(frozen=True)
class _Step:
    """One of the user's calls, as it is made on matrices."""

    node: fx.Node
    function: Callable[..., Any]
    arguments: Any
    dtype: str
    #: Whether it computes anything, and whether it only rounds.
    is_alias: bool
    is_cast: bool
    #: What it reduces the rows of, if it does.
    subject: fx.Node | None


def _step(node: fx.Node, reduces_rows: bool, is_total: bool) -> _Step:
    function: Any = node.target
    function = getattr(torch.Tensor, function) if node.op == "call_method" else function
    arguments, is_alias = (node.args, node.kwargs), graph.is_alias(node)
    if is_total and graph.name(node) in LOSSES:
        arguments = (), loss_arguments(node, *arguments) | {"reduction": "none"}
    elif is_total or is_alias:
        function = torch.Tensor.detach if graph.name(node) == "detach" else _unchanged
        arguments, is_alias = ((graph.subject_of(node),), {}), True
    dtype = dtype_name(graph.value(node).dtype)
    subject = graph.subject_of(node) if reduces_rows else None
    return _Step(node, function, arguments, dtype, is_alias, graph.is_float_cast(node), subject)


class TracedCode:
    """For the gate it makes the same calls on matrices, whose rows and columns are a kernel's.

    There a row's value keeps its dimension, views do nothing, and a total gives its terms.
    """

    def __init__(
        self, module: fx.GraphModule, reducing: Collection[int] = (), ends_in_total: bool = False
    ) -> None:
        """`module` is one that `as_module` made, and is ours from now on.

        `reducing` numbers the steps that work on whole rows.
        """
        self.run = module.forward
        self.digest = digest(module.code)
        *nodes, self._output = module.graph.nodes
        self._operands = [node for node in nodes if node.op == "placeholder"]
        steps = nodes[len(self._operands) :]
        self._steps = [
            _step(node, number in reducing, ends_in_total and node is steps[-1])
            for number, node in enumerate(steps)
        ]
        self._ranks = {n: 0 if graph.is_number(n) else len(graph.shape(n)) for n in nodes}
        self._ranks |= {steps[-1]: 2} if ends_in_total else {}
        for node in nodes:  # It would keep Dynamo's fake tensors alive.
            node.meta = {}

    @property
    def rounding_steps(self) -> list[int]:
        steps = enumerate(self._steps)
        return [number for number, step in steps if step.dtype in FLOATS and not step.is_alias]

    def _call(self, step: _Step, values: dict[fx.Node, Any], is_wide: bool) -> Any:
        def argument(node: fx.Node) -> Any:
            return _with_rank(values[node], self._ranks[node]) if step.subject else values[node]

        args, keywords = fx.map_arg(step.arguments, argument)
        if is_wide and not step.is_cast:
            args, keywords = _widened_call(args, keywords)
        result, rank = step.function(*args, **keywords), self._ranks[step.node]
        if step.subject:
            return _as_matrix(result, len(values[step.subject]), rank)
        return result if bool(rank) == bool(result.dim()) else _as_matrix(result, 1, rank)

    def _evaluate(self, operands: Sequence[Any], after: AfterStep | None) -> Any:
        values = dict(zip(self._operands, operands, strict=True))
        for number, step in enumerate(self._steps):
            values[step.node] = result = self._call(step, values, is_wide=after is not None)
            if after and step.dtype in FLOATS and not step.is_alias:
                values[step.node] = after(number, result.double(), step.dtype)
        return fx.map_arg(self._output.args[0], values.__getitem__)

    def on_matrices(self, *operands: Any) -> Any:
        return self._evaluate(operands, None)

    def in_float64(self, operands: Sequence[Any], after: AfterStep = as_it_is) -> Any:
        return self._evaluate(operands, after)


class OpCode:
    """In the place of traced code, for a call of `ops.*`: one step, which is torch's op."""

    rounding_steps = (0,)

    def __init__(self, op: Definition, dtype: str) -> None:
        self.run, self.digest = op.incumbent, repr(op.constants)
        self._op, self._dtype = op, dtype

    def on_matrices(self, first: torch.Tensor, *others: torch.Tensor) -> torch.Tensor:
        if not self._op.reduces:
            return self.run(first, *others)
        return _as_matrix(self.run(first, *(x.squeeze(0) for x in others)), len(first), 2)

    def in_float64(self, operands: Sequence[Any], after: AfterStep = as_it_is) -> torch.Tensor:
        return after(0, self.on_matrices(*operands), self._dtype)
