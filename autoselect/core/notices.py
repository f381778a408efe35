"""Warnings that something on our side failed, each given once per process."""

import warnings


class AutoselectWarning(UserWarning):
    """autoselect could not do its part. The result is still right.

    >>> import warnings
    >>> with warnings.catch_warnings():
    ...     warnings.simplefilter("error", AutoselectWarning)  # So that a fallback fails a test.
    ...     found = warm("relu", "fp32", [64], progress=False)
    """


given: set[str] = set()


def warn_once(topic: str, message: str) -> None:
    if topic not in given:
        given.add(topic)
        warnings.warn(f"autoselect: {message}", AutoselectWarning, stacklevel=2)
