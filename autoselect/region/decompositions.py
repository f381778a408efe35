"""Reads a call that no table has through torch's own decomposition of it.

Such a reading has not been tested by us, so it is first compared with the call itself: its values,
and its gradients at every kink, where two ways to write one function may differ.
"""

import functools
import math
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor, fx

from autoselect.core import torch_internals
from autoselect.core.autograd import own_autograd
from autoselect.core.dtypes import dtype_name
from autoselect.formula import terms, tree
from autoselect.formula.evaluation import evaluate
from autoselect.formula.terms import Composite, node_of
from autoselect.formula.tree import Node
from autoselect.region import derivatives, graph, lowering
from autoselect.region.readers.call import NotFusable, require
from autoselect.region.torch_calls import JUMPING, is_readable, read_step

_USUAL = (0, 1e-30, 1e-4, 0.3, 0.5, 1, 1.7, 2, 3, 7.5, 30, 100, 1e30, math.inf)
_MOST_OPERANDS = 3
_CPU = torch.device("cpu")
_readings: dict[tuple[object, ...], Composite | None] = {}


def _may_be_pointwise(node: fx.Node) -> bool:
    name, inputs = graph.name(node), node.all_input_nodes
    is_known = is_readable(name) or name in (*graph.ALLOCATING, *graph.MAY_BE_VIEWS)
    if not name or is_known or graph.writes_in_place(node) or "out" in node.kwargs:
        return False
    if len(inputs) > _MOST_OPERANDS or not all(map(graph.is_float_tensor, [node, *inputs])):
        return False
    shape = graph.shape(node)
    is_broadcast = all(graph.broadcasts_to(graph.shape(x), shape) for x in inputs)
    return is_broadcast and shape in map(graph.shape, inputs)


def _as_function(node: fx.Node) -> Callable[..., Tensor]:
    target: Any = getattr(Tensor, str(node.target)) if node.op == "call_method" else node.target

    def function(*operands: Tensor) -> Tensor:
        given = dict(zip(node.all_input_nodes, operands, strict=True))
        args, keywords = fx.map_arg((node.args, node.kwargs), given.__getitem__)
        return target(*args, **keywords)  # type: ignore[no-any-return]

    return function


@functools.cache
def _of_unknown_calls() -> dict[Any, Any]:
    known = torch_internals.decompositions().items()
    return {op: rule for op, rule in known if not is_readable(op.__name__.partition(".")[0])}


def _traced(function: Callable[..., Tensor], count: int) -> Node:
    from torch.fx.experimental.proxy_tensor import make_fx

    given = [torch.ones(2, 3, dtype=torch.float32, device="cpu") for _ in range(count)]
    # On fake tensors, so that a random call draws nothing.
    trace = make_fx(lambda operands: function(*operands), _of_unknown_calls(), "fake")
    *nodes, output = trace(given).graph.nodes
    found = {node: tree.argument(k, "float32") for k, node in enumerate(nodes[:count])}
    for node in nodes:
        node.meta["example_value"] = node.meta.get("val")
    for node in nodes[count:]:
        if graph.name(node) == "scalar_tensor":
            found[node] = node_of(node.args[0])
        else:
            is_of_operands = set(node.all_input_nodes) <= set(nodes[:count])
            require(graph.shape(node) == ("2", "3"))
            require(is_of_operands or graph.name(node) not in JUMPING)
            found[node] = read_step(node, found.__getitem__, finds_users_ops=False)
    formula: Node = found[output.all_input_nodes[0]]
    require(formula.args and formula.dtype == "float32" and not terms.reduces(formula))
    return terms.unmarked(formula)


def _probes(formula: Node, count: int) -> list[Tensor]:
    """Every combination of usual values and the formula's own constants."""
    constants = [node.value for node in terms.steps(formula) if node.op == "const"]
    sizes = torch.tensor([*_USUAL, *constants[:12]], dtype=torch.float32, device="cpu")
    values = torch.cat([sizes, -sizes, sizes[:1] / 0])
    return [x.flatten() for x in torch.meshgrid(*[values] * count, indexing="ij")]


def _agrees(formula: Node, function: Callable[..., Tensor], needs_grad: Sequence[bool]) -> bool:
    count = len(needs_grad)
    operands, (*own, own_grad) = _probes(formula, count), tree.arguments(["float32"] * (count + 1))
    with own_autograd():
        leaves = [x.clone().requires_grad_(k) for x, k in zip(operands, needs_grad, strict=True)]
        result, wanted = function(*leaves), list(compress(leaves, needs_grad))
        grad = torch.ones_like(result)
        theirs = [result.detach(), *(torch.autograd.grad(result, wanted, grad) if wanted else ())]
    ours = [formula, *derivatives.gradients(formula, own_grad, list(compress(own, needs_grad)))]
    lowered = (lowering.lower(each, None, grad.device) for each in ours)
    return all(
        torch.allclose(evaluate(each, [*operands, grad]), expected, 1e-4, 1e-6, equal_nan=True)
        for each, expected in zip(lowered, theirs, strict=True)
    )


def _reading(node: fx.Node) -> Composite | None:
    if not _may_be_pointwise(node):
        return None
    count, places = len(node.all_input_nodes), node.all_input_nodes.index
    form = repr(fx.map_arg((node.args, node.kwargs), lambda arg: f"x{places(arg)}"))
    needs_grad = tuple(graph.value(x).requires_grad for x in node.all_input_nodes)
    needs_grad = needs_grad if graph.value(node).requires_grad else (False,) * count
    if (key := (node.target, form, needs_grad)) not in _readings:
        function, _readings[key] = _as_function(node), None
        try:
            with (
                torch_internals.outside_the_trace(_CPU),
                torch.inference_mode(False),
                torch.no_grad(),
            ):
                formula = _traced(function, count)
                require(_agrees(formula, function, needs_grad))
        except Exception:  # Whatever stops torch's tracer, the call stays as it is.
            return None
        fixed = [repr(x) for x in node.args if not isinstance(x, fx.Node)]
        fixed += [f"{name}={x!r}" for name, x in node.kwargs.items() if not isinstance(x, fx.Node)]
        _readings[key] = Composite(graph.name(node), formula, tuple(fixed))
    return _readings[key]


def _may_jump(record: Composite) -> bool:
    steps = terms.steps(record.formula)
    return any(
        s.value.jumps if s.op == "site" else s.dtype == "bool" or s.op == "fmod" for s in steps
    )


def is_continuous(node: fx.Node) -> bool:
    """False if that is not known."""
    return (record := _reading(node)) is not None and not _may_jump(record)


def read(node: fx.Node, term_of: Callable[[fx.Node], Node]) -> Node:
    """As `read_step` does, and any call that can be decomposed too. Raises NotFusable."""
    try:
        return read_step(node, term_of)
    except NotFusable:
        if (record := _reading(node)) is None:
            raise
    dtype = dtype_name(graph.value(node).dtype)
    require(dtype == "float32" or not _may_jump(record))  # torch may round a threshold to 16 bits.
    return tree.node("composite", dtype, list(map(term_of, node.all_input_nodes)), record)
