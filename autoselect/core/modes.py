"""Modes of one thread, in which `verify` and tracing run no kernel, or every kernel."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from autoselect.core import settings
from autoselect.core.context import holding

kernels_chosen = 0
wants_originals = ContextVar("wants_originals", default=False)
is_verifying = ContextVar("is_verifying", default=False)


def note_kernel() -> None:
    global kernels_chosen
    kernels_chosen += 1


def is_off() -> bool:
    return wants_originals.get() or settings.current().mode == "off"


@contextmanager
def originals_only(wanted: bool = True) -> Iterator[None]:
    """Like the mode `off`, but for this thread alone."""
    with holding(wants_originals, wanted):
        yield


@contextmanager
def verifying() -> Iterator[None]:
    """Eager calls also run the kernels that only a captured graph would."""
    with holding(is_verifying, True):
        yield
