"""A shallow copy of a module takes over its attributes, and ours would go on running the original.

`copy.copy` and `DataParallel` look their methods up on the instance, so those are set there.
"""

import copy
import functools
import sys
from typing import Any

from torch import nn

from autoselect import torch_internals
from autoselect.torch_internals import REDIRECTION, REPLICATE

_METHODS = ("__reduce_ex__", REPLICATE)


class Bound:
    """What runs one module, and is stored in that module's attributes."""

    def move_to(self, twin: nn.Module) -> None:
        """`twin` is a shallow copy that holds this object. Afterwards it does not."""
        raise NotImplementedError


def separate(twin: nn.Module) -> nn.Module:
    """Makes a shallow copy run its own weights and attributes."""
    for name in _METHODS:
        vars(twin).pop(name, None)
    for name in (REDIRECTION, "forward"):
        if isinstance(bound := vars(twin).get(name), Bound):
            bound.move_to(twin)
    return twin


def _replica(module: nn.Module) -> nn.Module:
    return separate(getattr(type(module), REPLICATE)(module))


def _reduced(module: nn.Module, protocol: int) -> Any:
    """Pickles may hold this function and `_replica`."""
    if sys._getframe(1).f_code is copy.copy.__code__:
        return separate, (copy.copy(_Recipe(module, protocol)),)
    recipe: Any = type(module).__reduce_ex__(module, protocol)
    if len(recipe) < 3 or type(recipe[2]) is not dict:
        return recipe
    state = {name: value for name, value in recipe[2].items() if name not in _METHODS}
    return *recipe[:2], state, *recipe[3:]


class _Recipe:
    """Copying it gives what copying the module would give without us."""

    def __init__(self, module: nn.Module, protocol: int) -> None:
        self._recipe = type(module).__reduce_ex__(module, protocol)

    def __reduce_ex__(self, protocol: object) -> Any:
        return self._recipe


def watch(module: nn.Module) -> None:
    torch_internals.inline_only(unnoticed_twin)
    methods = (functools.partial(each, module) for each in (_reduced, _replica))
    torch_internals.set_unscripted(module, dict(zip(_METHODS, methods, strict=True)))


def unnoticed_twin(module: nn.Module) -> nn.Module | None:
    """The module that torch is calling, if it is a copy that was made from `vars(module)`."""
    called = torch_internals.module_calling(sys._getframe(2))
    if called is None or called is module:
        return None
    is_a_copy = getattr(vars(called).get(REPLICATE), "args", (None,))[0] is module
    return called if is_a_copy else None
