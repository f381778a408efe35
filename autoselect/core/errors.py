"""The failures that the package tells apart, and how they are put into words and warnings."""

import difflib
import sys
import warnings
from collections.abc import Iterable


class InputError(ValueError):
    """A setting, argument or file from the user is wrong. Commands exit 2 on it."""


class ToolchainError(RuntimeError):
    """Nothing can be compiled on this machine. The message says what to install."""


class UnsupportedError(Exception):
    """A candidate cannot be expressed for a backend."""


class MisspeltError(UnsupportedError):
    """A candidate names something that Triton does not have, so no backend can express it."""


class CompileError(Exception):
    """One candidate could not be built, or killed the process that ran it."""


class Declined(Exception):
    """A call is not one to accelerate. That is no failure, and the message says why."""


class PostponedError(Exception):
    """Tuning cannot happen now (no memory, a busy device) but may succeed later."""


def unknown(what: str, given: str, known: Iterable[str]) -> InputError:
    names = list(known)
    close = difflib.get_close_matches(given, names, n=1)
    hint = f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(names)}"
    return InputError(f"unknown {what} {given[:60]!r}; {hint}")


def summary(error: BaseException) -> str:
    """One bounded line: compilers print pages, and the cause is usually in one of them."""
    while error.__cause__ is not None and type(error).__name__ == "CompilationError":
        error = error.__cause__
    lines = [line.strip() for line in str(error).splitlines() if line.strip(" -/^\t")]
    telling = [line for line in lines if "error" in line.lower()]
    line = (telling[:1] or lines[-1:] or [""])[0][:300]
    if type(error).__module__ == __name__:
        return line
    return f"{type(error).__name__}: {line}" if line else type(error).__name__


class AutoselectWarning(UserWarning):
    """autoselect could not do its part. The result is still right.

    >>> import warnings
    >>> with warnings.catch_warnings():
    ...     warnings.simplefilter("error", AutoselectWarning)  # So that a fallback fails a test.
    ...     found = warm("relu", "fp32", [64], progress=False)
    """


_warned: set[str] = set()
obeys_filters = True


def warn_once(topic: str, message: str) -> None:
    """Once in a process, for each topic."""
    if topic not in _warned:
        _warned.add(topic)
        if obeys_filters:
            warnings.warn(f"autoselect: {message}", AutoselectWarning, stacklevel=2)
        else:
            print(f"autoselect: {message}", file=sys.stderr)
