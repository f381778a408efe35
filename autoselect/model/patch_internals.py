"""The means to change a part of Dynamo for the length of a trace, and to add a guard to one."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from autoselect.core.torch_internals import find

Method = Callable[..., Any]
#: The path of a class or module, the name to replace in it, and what makes the replacement.
Change = tuple[str, str, Callable[[Any], Any]]

VARIABLES = "torch._dynamo.variables"


@contextmanager
def replaced(owner_path: str, name: str, replacement: Callable[[Any], Any]) -> Iterator[None]:
    owner = find(owner_path, otherwise=None)
    if name not in getattr(owner, "__dict__", ()):
        yield
        return
    own = vars(owner)[name]
    setattr(owner, name, replacement(own if own is None else getattr(owner, name)))
    try:
        yield
    finally:
        setattr(owner, name, own)


def add_guard(add: Callable[..., None], check: Callable[[Any], bool], text: str) -> None:
    try:
        add(check, [text], None)
    except TypeError:  # Older versions take no stack.
        add(check, [text])
