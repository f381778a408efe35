"""Finds the user's op whose reference is a call of torch's, such as `F.softsign` or its module."""

import functools
from typing import Any

import torch
from torch import fx
from torch.overrides import TorchFunctionMode

from autoselect.catalogue import registry
from autoselect.catalogue.definition import Definition
from autoselect.region import graph

CallForm = tuple[str, tuple[Any, ...], dict[str, Any]]


class _Recorder(TorchFunctionMode):
    """Takes down the outermost calls as graph nodes, and computes nothing."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[fx.Node] = []
        self._graph, self.result = fx.Graph(), torch.empty(0)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.calls.append(self._graph.create_node("call_function", func, args, kwargs, "call"))
        return self.result


def _form(node: fx.Node, operands: int) -> CallForm:
    args, keywords = graph.arguments(node)
    return graph.name(node), args[operands:], keywords


@functools.lru_cache(maxsize=256)
def _form_of(op: Definition) -> CallForm | None:
    """None unless the reference is one call, with the op's operands in front."""
    operands, recorder = [torch.empty(0) for _ in range(op.arity)], _Recorder()
    try:
        with recorder:
            result = op.reference(*operands)
        [call] = recorder.calls
    except Exception:
        return None
    is_plain = list(map(id, call.args[: op.arity])) == list(map(id, operands))
    _, others, keywords = form = _form(call, op.arity)
    has_state = any(map(torch.is_tensor, (*others, *keywords.values())))
    return form if result is recorder.result and is_plain and not has_state else None


def op_called(node: fx.Node) -> Definition | None:
    """The latest to be defined. One with a domain is used only where the user asks for it."""
    for op in (op.usual for op in reversed(registry.definitions()) if not op.built_in):
        if graph.name(node) and not op.domain and _form_of(op) == _form(node, op.arity):
            return op
    return None
