"""An op as any torch function, which is called as it is and never read."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, eq=False)
class Implementation:
    name: str
    function: Callable[..., Any]
    #: The type of device that it is for. None is any.
    device: str | None = None
    #: It takes the function's arguments, and says whether their shapes and dtypes suit.
    when: Callable[..., object] | None = None
    #: Whether people would call it instead of torch. A winner is then timed against it even if the
    #: gate has rejected it.
    is_vendors: bool = False
    #: It takes the arguments too, and gives a reason for rejection that no probe is sure to show.
    flaw: Callable[..., str | None] = lambda *arguments: None
