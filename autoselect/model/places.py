"""Where a graph's nodes lie in the model, for `explain`.

Equal layers share a trace. So a node knows only its path below the module that the graph was
traced in, and that module is looked up when the graph runs.
"""

import itertools
import re
import sys
import traceback
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import fx
from torch.utils.weak import WeakIdKeyDictionary

from autoselect.core.callers import LIBRARIES
from autoselect.region import graph
from autoselect.runtime import call_counts
from autoselect.runtime.call_counts import Place

# What a traced frame calls its module: a trampoline of ours, a method, or the root's trampoline.
_OWNERS = ("module", "self", "function")
_NOT_PATH = ("__self__", "__wrapped__", "__dict__", "_module", "_modules", "_orig_mod")
_TRAMPOLINE = "selected_"

_serial_numbers = itertools.count()
_paths = WeakIdKeyDictionary()
_running_in = ContextVar("running_in", default="")

# A place where no kernel runs, and why.
Note = tuple[Place, str]


def unique_name() -> str:
    """For a trampoline's code."""
    return f"{_TRAMPOLINE}{next(_serial_numbers)}"


def remember(module: torch.nn.Module, path: str) -> None:
    """A part that is also decorated by itself keeps its path in the whole."""
    _paths[module] = max(path, _paths.get(module, ""), key=len)


def path_of(module: object) -> str | None:
    return _paths.get(module) if isinstance(module, torch.nn.Module) else None


def of_node(node: fx.Node, name: str, formula: str | None = None) -> Place:
    sources = [source for source, _ in node.meta.get("nn_module_stack", {}).values()]
    below = re.sub(r"^.*?[LG]\['\w+'\](\[\d+\])?", "", sources[-1] if sources else "")
    path = ".".join(word for word in re.findall(r"\w+", below) if word not in _NOT_PATH)
    return Place(name, formula, graph.location(node), path)


def in_the_same_module(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a part of a graph that runs again later, as under a checkpoint."""
    path = _running_in.get()

    def run(*inputs: Any) -> Any:
        token = _running_in.set(path)
        try:
            return function(*inputs)
        finally:
            _running_in.reset(token)

    return run


def in_model(place: Place) -> Place:
    """With its path from the top of the model."""
    path = ".".join(filter(None, [_running_in.get(), place.module]))
    return place._replace(module=path or None)


def _traced_module() -> str:
    for frame, _ in traceback.walk_stack(sys._getframe()):
        code = frame.f_code
        if _TRAMPOLINE in code.co_name or not code.co_filename.startswith(LIBRARIES):
            owners = [frame.f_locals.get(name) for name in _OWNERS]
            paths = (path_of(getattr(owner, "__self__", owner)) for owner in owners)
            return next((path for path in paths if path is not None), "")
    return ""


def with_notes(run: Callable[..., Any], notes: Sequence[Note]) -> Callable[..., Any]:
    """A graph that tells `explain` which module it runs in, and what it leaves unaccelerated."""

    def run_graph(*inputs: Any) -> Any:
        if not call_counts.active:
            return run(*inputs)
        token = _running_in.set(_traced_module())
        try:
            for place, reason in notes:
                call_counts.skip(in_model(place), reason)
            return run(*inputs)
        finally:
            _running_in.reset(token)

    return run_graph
