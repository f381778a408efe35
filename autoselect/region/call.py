"""One call of an op or a region."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from autoselect.backends.layout import Layout
from autoselect.backends.protocol import Backend
from autoselect.core.calls import Function
from autoselect.core.tolerance import Tolerance


@dataclass(frozen=True)
class Call:
    backend: Backend
    operands: Sequence[Any]
    layout: Layout
    tolerance: str | Tolerance
    training: bool = False
    #: Given a function and the incumbent, it adds all that a user's call would go through.
    as_served: Callable[[Function, Function, Backend], Function] = lambda run, *_: run
