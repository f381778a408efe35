"""A shallow copy of a module takes over its attributes, and ours would go on running the original.

`DataParallel` looks its method up on the instance, so that is set there. `copy` and `pickle` go by
the class, and an instance that was not decorated passes through their hooks unchanged.
"""

import copy
import copyreg
import functools
import pickle
import sys
from collections.abc import Callable
from typing import Any

from torch import nn

from autoselect.core import torch_internals
from autoselect.core.torch_internals import REDIRECTION, REPLICATE


class Bound:
    """What runs one module, and is stored in that module's attributes."""

    def move_to(self, twin: nn.Module) -> None:
        """`twin` is a shallow copy that holds this object. Afterwards it does not."""
        raise NotImplementedError


def separate(twin: nn.Module) -> nn.Module:
    """Makes a shallow copy run its own weights and attributes."""
    if _owner(twin) not in (None, twin):
        del vars(twin)[REPLICATE]
        for name in (REDIRECTION, "forward"):
            if isinstance(bound := vars(twin).get(name), Bound):
                bound.move_to(twin)
    return twin


def _owner(module: nn.Module) -> nn.Module | None:
    """The module for which our attributes in this one were made."""
    method: Any = getattr(module, "__dict__", {}).get(REPLICATE)
    return method.args[0] if getattr(method, "func", None) is _replica else None


def _replica(module: nn.Module) -> nn.Module:
    return separate(getattr(type(module), REPLICATE)(module))


def _without(module: nn.Module, *names: str) -> nn.Module:
    """A shallow copy that lacks these attributes."""
    bare = object.__new__(type(module))
    vars(bare).update({name: x for name, x in vars(module).items() if name not in names})
    return bare


def _recipe(module: nn.Module) -> Any:
    return module.__reduce_ex__(pickle.DEFAULT_PROTOCOL)


class _Made:
    """Copying it gives what the recipe makes."""

    def __init__(self, recipe: Any) -> None:
        self._recipe = recipe

    def __reduce_ex__(self, protocol: object) -> Any:
        return self._recipe


def _reduced(usual: Callable[[nn.Module], Any], module: nn.Module) -> Any:
    if _owner(separate(module)) is None:
        return usual(module)
    if sys._getframe(1).f_code is copy.copy.__code__:
        return separate, (copy.copy(_Made(usual(module))),)
    recipe = usual(module)
    if len(recipe) > 2 and type(recipe[2]) is dict:
        return *recipe[:2], {k: x for k, x in recipe[2].items() if k != REPLICATE}, *recipe[3:]
    ours = {k: x for k, x in vars(module).items() if k == "forward" and isinstance(x, Bound)}
    if len(recipe) == 2:  # As for an FX graph. Among the arguments, ours would make a cycle.
        return *usual(_without(module, REPLICATE, REDIRECTION, *ours)), ours or None
    return recipe


@functools.cache
def _watch_class(kind: Any) -> None:
    usual = copyreg.dispatch_table.get(kind, _recipe)
    copyreg.pickle(kind, functools.partial(_reduced, usual))
    if own := getattr(kind, "__copy__", None):
        kind.__copy__ = functools.wraps(own)(lambda module: separate(own(module)))


def watch(module: nn.Module) -> None:
    torch_internals.inline_only(unnoticed_twin)
    _watch_class(type(module))  # type: ignore[arg-type]
    torch_internals.set_unscripted(module, {REPLICATE: functools.partial(_replica, module)})


def unwatch(module: nn.Module) -> None:
    """Also drops the redirection of its call, unless `Module.compile` made that."""
    ours = [REPLICATE] if _owner(module) is not None else []
    if isinstance(torch_internals.redirected_call(module), Bound | None):
        ours.append(REDIRECTION)
    torch_internals.unset_unscripted(module, ours)


def unnoticed_twin(module: nn.Module) -> nn.Module | None:
    """The module that torch is calling, if it is a copy that was made from `vars(module)`."""
    called = torch_internals.module_calling(sys._getframe(2))
    return None if called is None or called is module or _owner(called) is not module else called
