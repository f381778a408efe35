"""Undoes the decorator."""

import functools
import types
from collections.abc import Iterator
from typing import Any, TypeVar

from torch import nn

from autoselect.core.triton_internals import is_launchable
from autoselect.model import copies
from autoselect.model.capture import Captured, CapturedForward

Target = TypeVar("Target")


def _is_decorated_function(function: object) -> bool:
    """`functools.wraps` also copies our mark to a decorator that lies over ours."""
    captured = getattr(function, "_autoselect", None)
    inner = getattr(function, "__wrapped__", None)
    return isinstance(captured, Captured) and inner is captured.__wrapped__


def without_decorator(function: Any) -> Any:
    if isinstance(function, types.MethodType):
        return types.MethodType(without_decorator(function.__func__), function.__self__)
    if isinstance(function, CapturedForward) or _is_decorated_function(function):
        return without_decorator(function.__wrapped__)
    return function


def _is_ours(attribute: object) -> bool:
    function = attribute.__func__ if isinstance(attribute, types.MethodType) else attribute
    is_marked = isinstance(function, types.FunctionType) and _is_decorated_function(function)
    return is_marked or isinstance(attribute, CapturedForward)


def _layers(target: Any) -> Iterator[Any]:
    """It, and whatever it is seen to wrap."""
    while target is not None:
        yield target
        is_partial = isinstance(target, functools.partial)
        target = target.func if is_partial else getattr(target, "__wrapped__", None)


def module_of(target: Any) -> nn.Module | None:
    """The module that it is, or is a method of, under any decorators."""
    owners = (getattr(layer, "__self__", layer) for layer in _layers(target))
    return next((owner for owner in owners if isinstance(owner, nn.Module)), None)


def _require_outermost(function: Any) -> None:
    if any(map(_is_ours, _layers(without_decorator(function)))):
        raise TypeError(f"another decorator lies over @autoselect on {function!r}; remove it first")


def is_decorated(target: Any) -> bool:
    """For a module, whether any part of it is, by itself or by its class."""
    if not isinstance(target, nn.Module):
        return isinstance(target, Captured) or hasattr(target, "_autoselect")
    return any(is_decorated(part.forward) for part in target.modules())


def _restore_part(part: nn.Module) -> None:
    own = vars(copies.separate(part))
    # A library that wraps `forward` keeps ours under another name.
    for name in [name for name, attribute in own.items() if _is_ours(attribute)]:
        own[name] = without_decorator(own[name])
        inherited = getattr(type(part), name, None)
        if callable(inherited) and own[name] == types.MethodType(
            without_decorator(inherited), part
        ):
            del own[name]
    copies.unwatch(part)


def restore(target: Target) -> Target:
    """Undo `autoselect` on a module and all its parts, on a module class, or on a function.

    A module or a class is changed in place and returned. The module then saves and loads without
    this package. What was never decorated is returned as it is.

    >>> import pickle, torch
    >>> model = restore(autoselect(torch.nn.GELU()))
    >>> b"autoselect" in pickle.dumps(model)
    False
    """
    if isinstance(target, nn.Module):
        for part in target.modules():
            _require_outermost(vars(part).get("forward"))
        for part in target.modules():
            _restore_part(part)
        return target
    if isinstance(target, type) and issubclass(target, nn.Module):
        for name, method in list(vars(target).items()):
            if _is_ours(method):
                setattr(target, name, without_decorator(method))
        return target
    if isinstance(target, type) or is_launchable(target) or not callable(target):
        raise TypeError(f"restore takes an nn.Module, its class or a function, not {target!r}")
    _require_outermost(target)
    return without_decorator(target)  # type: ignore[no-any-return]
