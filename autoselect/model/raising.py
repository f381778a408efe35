"""A graph that raises, as for an index out of range, has skipped the Python code around its ops.

That includes `except` clauses, the ends of `with` blocks, and assignments before the error.
"""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import fx

from autoselect import torch_internals
from autoselect.region import graph

# They write running statistics without counting it as a write.
_NORMS_WITH_STATE = ("batch_norm", "instance_norm")
# What torch's ops raise. A checkpoint ends its recomputation with an exception of another kind.
_OPS_ERRORS = (RuntimeError, IndexError, ValueError, AssertionError)

_starts_the_call = ContextVar("starts_the_call", default=False)


class RunTheOriginal(Exception):
    """A call has failed before it had any effect, so the original can show what eager does."""


@contextmanager
def tracing(starts_the_call: bool) -> Iterator[None]:
    token = _starts_the_call.set(starts_the_call)
    try:
        yield
    finally:
        _starts_the_call.reset(token)


def _has_an_effect(node: fx.Node) -> bool:
    if node.op == "placeholder":
        value = graph.value(node)
        is_tensor = isinstance(value, torch.Tensor)
        return is_tensor and (value.is_inference() or torch_internals.writes_to(value) > 0)
    if graph.name(node) in _NORMS_WITH_STATE:
        return any(argument is True for argument in (*node.args, *node.kwargs.values()))
    # Such as a collective or a custom op, which may do anything.
    home = getattr(node.target, "__module__", None) or ""
    return home.startswith("torch.distributed") or torch_internals.is_foreign_op(node.target)


def is_repeatable(module: fx.GraphModule) -> bool:
    """Whether nothing has changed when the graph that is being compiled raises."""
    graphs = (each.graph for each in module.modules() if isinstance(each, fx.GraphModule))
    nodes = (node for each in graphs for node in each.nodes)
    return _starts_the_call.get() and not any(map(_has_an_effect, nodes))


def _leave_open_blocks(error: BaseException) -> None:
    """A graph's variable holds the manager of each block that it has entered and not left."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    graphs = (frame for frame in frames if frame.f_code.co_filename.startswith("<eval_with_key>"))
    for frame in list(graphs)[:1]:
        for value in reversed(list(frame.f_locals.values())):
            if isinstance(value, torch.autocast | torch_internals.InferenceMode):
                value.__exit__(None, None, None)


def cleaning_up(run: Callable[..., Any], may_repeat: bool) -> Callable[..., Any]:
    def run_and_clean_up(*inputs: Any) -> Any:
        had_gradients = torch.is_grad_enabled()
        try:
            return run(*inputs)
        except BaseException as error:
            _leave_open_blocks(error)
            torch.set_grad_enabled(had_gradients)
            if may_repeat and isinstance(error, _OPS_ERRORS):
                raise RunTheOriginal from None
            raise

    return run_and_clean_up
