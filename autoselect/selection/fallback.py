"""When something of ours fails: the incumbent runs, and one warning says why."""

import time

from autoselect.errors import PostponedError, ToolchainError, summary
from autoselect.notices import AutoselectWarning, warn_once
from autoselect.selection.candidates import is_out_of_memory

RETRY_AFTER_S = 30.0


def report_fallback(what: str, error: Exception) -> bool:
    """Warn that the incumbent runs because of `error`. True if trying again later may help."""
    if isinstance(error, PostponedError) or is_out_of_memory(error):
        warn_once(f"postponed {error}", f"tuning {what} is put off: {summary(error)}")
        return True
    if isinstance(error, ToolchainError):
        warn_once("toolchain", f"{error}. Until then, everything runs as it would without us")
    else:
        warn_once(summary(error), f"{what} runs unchanged, because of {summary(error)}")
    return False


class Retries:
    """Spaces out one subject's attempts at tuning."""

    def __init__(self) -> None:
        self.next_at = 0.0

    def must_wait(self) -> bool:
        return time.monotonic() < self.next_at

    def worthwhile_after(self, what: str, error: Exception) -> bool:
        if isinstance(error, AutoselectWarning):  # The user has made warnings errors.
            raise error
        worthwhile = report_fallback(what, error)
        if worthwhile:
            self.next_at = time.monotonic() + RETRY_AFTER_S
        return worthwhile
