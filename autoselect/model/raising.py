"""A graph that raises, as for an index out of range, has skipped the Python code around its ops.

If nothing has changed by then, the original runs in its place. Otherwise the graph must hold no
op that has a handler, and the blocks that it has entered are left for it.
"""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import fx
from torch.backends import cuda

from autoselect.core import torch_internals
from autoselect.core.context import holding
from autoselect.model import handlers
from autoselect.model.effects import Effects
from autoselect.region import graph

# The global switches that a `with` block in a graph sets: how each is read, and how it is set.
_GRADIENTS = [(torch.is_grad_enabled, torch.set_grad_enabled)]
_ATTENTION = [
    (getattr(cuda, f"{kernel}_sdp_enabled"), getattr(cuda, f"enable_{kernel}_sdp"))
    for kernel in ("flash", "mem_efficient", "math", "cudnn")
]

_traced: ContextVar[tuple[bool, Effects] | None] = ContextVar("traced", default=None)


class RunTheOriginal(Exception):
    """A call has failed before it had any effect, so the original can show what eager does."""


class LeftToPython(Exception):
    """A frame must run untraced. The functions that it calls are still traced."""

    def __init__(self, location: str | None, reason: str) -> None:
        super().__init__(reason)
        self.location = location


@contextmanager
def tracing(starts_the_call: bool) -> Iterator[Effects]:
    with holding(_traced, (starts_the_call, effects := Effects())):
        yield effects


def is_repeatable(module: fx.GraphModule) -> bool:
    """Whether nothing has changed when this graph raises. It may raise LeftToPython."""
    if (traced := _traced.get()) is None:  # The user's own torch.compile has traced it.
        return False
    starts_the_call, effects = traced
    if effects.replace_an_input(module):
        raise LeftToPython(None, "it assigns to a tensor's data")
    if starts_the_call and not effects.show_outside(module):
        return True
    # What a `finally` undoes may have been done before this graph.
    for location in handlers.handled_lines(module, counts_finally=not starts_the_call):
        raise LeftToPython(location, "an op's error must reach the `try` statement around it")
    return False


def _leave_open_blocks(error: BaseException) -> None:
    """A graph's variable holds the manager of each block that it has entered and not left."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    graphs = (frame for frame in frames if frame.f_code.co_filename.startswith("<eval_with_key>"))
    for frame in list(graphs)[:1]:
        for value in reversed(list(frame.f_locals.values())):
            if isinstance(value, torch.autocast | torch_internals.InferenceMode):
                value.__exit__(None, None, None)


def cleaning_up(
    run: Callable[..., Any], module: fx.GraphModule, may_repeat: bool
) -> Callable[..., Any]:
    sets_attention = any("sdpa_kernel" in node.name for node in graph.nodes_within(module))
    switches = _GRADIENTS + (_ATTENTION if sets_attention else [])

    def run_and_clean_up(*inputs: Any) -> Any:
        before = [(write, read()) for read, write in switches]
        try:
            return run(*inputs)
        except BaseException as error:
            _leave_open_blocks(error)
            for write, value in before:
                write(value)
            if may_repeat and isinstance(error, handlers.OPS_ERRORS):
                raise RunTheOriginal from None
            raise

    return run_and_clean_up
