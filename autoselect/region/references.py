"""Reads a user's reference and `derivative` as formulas, by tracing them."""

import functools
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Literal

import torch
from torch import fx
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode

from autoselect.catalogue.definition import Definition
from autoselect.core.autograd import own_autograd, steps_behind
from autoselect.core.errors import UnsupportedError, summary
from autoselect.core.torch_internals import with_function_modes
from autoselect.formula import tree
from autoselect.formula.terms import node_of, reduces
from autoselect.formula.tree import Node
from autoselect.region import graph
from autoselect.region.readers.call import NotFusable
from autoselect.region.torch_calls import JUMPING, read_step


def _read(node: fx.Node, terms: dict[fx.Node, Node], op: Definition) -> Node:
    name = graph.name(node)
    if name == "scalar_tensor" and graph.is_float_tensor(node):
        return node_of(node.args[0])  # type: ignore[arg-type]
    if name == "expand" and op.reduces and graph.shape(graph.subject_of(node))[-1:] == ("1",):
        return terms[graph.subject_of(node)]
    with suppress(NotFusable):
        step = read_step(node, terms.__getitem__, finds_users_ops=False)
        # Nothing keeps the last bit of a reference's steps, so none of them may jump.
        if name not in JUMPING and step.op != "total" and (op.reduces or not reduces(step)):
            return step
    what = "a tensor that is not an argument" if node.op == "get_attr" else name or node.target
    raise UnsupportedError(f"its reference uses {what}, which no kernel of an op computes")


def _trace_at(
    shapes: Sequence[Sequence[int]],
    op: Definition,
    function: Callable[..., Any],
    mode: Literal["real", "fake"] = "real",
) -> list[Node]:
    from torch.fx.experimental.proxy_tensor import make_fx

    count = len(shapes)
    try:
        with torch.inference_mode(False), torch.no_grad():
            one = torch.ones((), dtype=torch.float32, device="cpu")
            given = [one.clone().expand(shape) for shape in shapes]
            module = make_fx(lambda operands: function(*operands), tracing_mode=mode)(given)
    except Exception as error:
        raise UnsupportedError(f"its reference cannot be traced: {summary(error)}") from None
    *nodes, output = module.graph.nodes
    for node in nodes:
        node.meta["example_value"] = node.meta.get("val")
    terms = {node: tree.argument(k, "float32") for k, node in enumerate(nodes[:count])}
    for node in nodes[count:]:
        terms[node] = _read(node, terms, op)
    return [terms[result] for result in output.args[0]]


def _trace(op: Definition, function: Callable[..., Any], count: int) -> list[Node]:
    if not op.reduces:
        return _trace_at([(3,)] * count, op, function)
    # No two sizes are equal, so a row's value can only be broadcast along its own row.
    first, second = (_trace_at([shape] * count, op, function) for shape in [(2, 3), (2, 3, 5)])
    if first != second:
        raise UnsupportedError("its reference depends on the shape; use `mean` for a row's length")
    return first


@functools.lru_cache(maxsize=256)
def _traced(op: Definition, of_backward: bool) -> list[Node] | UnsupportedError:
    try:
        if of_backward and op.backward is not None:
            return _trace(op, op.backward, op.arity + 1)
        return _trace(op, lambda *operands: [op.reference(*operands)], op.arity)
    except UnsupportedError as error:
        return error


def _or_raise(found: list[Node] | UnsupportedError) -> list[Node]:
    if isinstance(found, UnsupportedError):
        raise UnsupportedError(str(found))
    return found


def formula(op: Definition) -> Node:
    """The reference in float32, over built-in ops. Raises UnsupportedError with the obstacle."""
    return _or_raise(_traced(op, False))[0]


def is_the_same_at(op: Definition, shapes: Sequence[Sequence[int]]) -> bool:
    """Whether its formula is what the reference computes on operands of these shapes."""
    try:
        return [formula(op)] == _trace_at(shapes, op, lambda *xs: [op.reference(*xs)], "fake")
    except UnsupportedError:
        return False


class _HookWatch(TorchFunctionMode):
    has_seen_one = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.has_seen_one |= func is torch.Tensor.register_hook
        return func(*args, **(kwargs or {}))


@functools.lru_cache(maxsize=256)
def has_backward_of_its_own(op: Definition) -> bool:
    """Whether the reference holds a hook or a custom autograd function, which no trace shows."""
    watch = _HookWatch()
    with torch.inference_mode(False), own_autograd(), with_function_modes():
        given = [torch.ones(3, dtype=torch.float32, device="cpu") for _ in range(op.arity)]
        leaves = [x.requires_grad_().clone() for x in given]
        with watch:
            result = op.reference(*leaves)
    steps = steps_behind([result])
    return watch.has_seen_one or any(isinstance(step, BackwardCFunction) for step in steps)


def given_gradients(op: Definition, grad: Node, operands: Sequence[Node]) -> list[Node]:
    """By the user's `derivative`. Raises UnsupportedError."""
    return [tree.substitute(part, [grad, *operands]) for part in _or_raise(_traced(op, True))]


def runs_alone(op: Definition) -> bool:
    """It has no formula to fuse: only implementations, or a fit that checks its operand first."""
    has_others = bool(op.domain or op.implementations) and not op.variants
    return has_others and isinstance(_traced(op, False), UnsupportedError)


def expanded(root: Node) -> Node:
    """With each op that has no variants replaced by its reference, unless it runs alone."""

    def expand(node: Node) -> Node:
        if node.op != "site" or node.value.variants or runs_alone(node.value):
            return node
        return tree.convert(tree.substitute(formula(node.value), node.args), node.dtype)

    return tree.transform(root, expand)
