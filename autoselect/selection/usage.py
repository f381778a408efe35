"""What `verify` needs of dispatch: that every kernel runs, and to know when there is none."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

kernels_chosen = 0
is_verifying = ContextVar("is_verifying", default=False)


def note_kernel() -> None:
    global kernels_chosen
    kernels_chosen += 1


@contextmanager
def verifying() -> Iterator[None]:
    """Eager calls also run the kernels that only a captured graph would."""
    token = is_verifying.set(True)
    try:
        yield
    finally:
        is_verifying.reset(token)
