"""Process-wide settings, from the environment and from `configure`."""

import math
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from autoselect.core.errors import InputError, unknown
from autoselect.core.tolerance import Tolerance, parse_tolerance

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Settings:
    cache_dir: Path
    mode: str = "tune"
    tolerance: str | Tolerance = "default"
    shape_key: str = "bucket"
    budget_s: float = 3.0
    bundles: tuple[Path, ...] = ()


def _choice(what: str, *options: str) -> Callable[[object], str]:
    def parse(given: object) -> str:
        if (text := str(given).strip().lower()) not in options:
            raise unknown(what, str(given), options)
        return text

    return parse


def _seconds(given: str | float) -> float:
    try:
        seconds = float(given)
    except (TypeError, ValueError):
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise InputError(f"budget_s must be a positive number of seconds, not {given!r}")
    return seconds


def _path(given: PathLike) -> Path:
    return Path(given).expanduser().absolute()


def _paths(given: PathLike | Iterable[PathLike]) -> tuple[Path, ...]:
    if isinstance(given, os.PathLike):
        return (_path(given),)
    parts = given.split(os.pathsep) if isinstance(given, str) else given
    return tuple(_path(part) for part in parts if part)


_PARSERS: dict[str, Callable[[Any], Any]] = {
    "cache_dir": _path,
    "mode": _choice("mode", "tune", "frozen", "off"),
    "tolerance": parse_tolerance,
    "shape_key": _choice("shape_key", "bucket", "exact"),
    "budget_s": _seconds,
    "bundles": _paths,
}

_active: Settings | None = None
change_listeners: list[Callable[[], None]] = []


def _variable(name: str) -> str:
    return f"AUTOSELECT_{name.upper()}"


def from_environment() -> Settings:
    values = {}
    for name, parse in _PARSERS.items():
        if text := os.environ.get(_variable(name), "").strip():
            try:
                values[name] = parse(text)
            except InputError as error:
                raise InputError(f"{_variable(name)}: {error}") from None
    if "cache_dir" not in values:
        import platformdirs

        values["cache_dir"] = platformdirs.user_cache_path("autoselect")
    return Settings(**values)


def to_environment(settings: Settings) -> dict[str, str]:
    """What makes a child process see the same settings."""
    texts = {**vars(settings), "bundles": os.pathsep.join(map(str, settings.bundles))}
    return {_variable(name): str(value) for name, value in texts.items()}


def current() -> Settings:
    global _active
    if _active is None:
        _active = from_environment()
    return _active


def _activate(settings: Settings) -> None:
    global _active
    changed, _active = settings != _active, settings
    if changed:
        for listener in change_listeners:
            listener()


class _Restorer:
    def __init__(self, previous: Settings) -> None:
        self._previous = previous

    def __enter__(self) -> None:
        return None

    def __exit__(self, *_: object) -> None:
        _activate(self._previous)


def configure(
    *,
    cache_dir: PathLike | None = None,
    mode: str | None = None,
    tolerance: str | Tolerance | None = None,
    shape_key: str | None = None,
    budget_s: float | None = None,
    bundles: PathLike | Iterable[PathLike] | None = None,
) -> _Restorer:
    """Change settings for the whole process. `with configure(...):` restores them on exit.

    >>> import torch
    >>> with configure(mode="off"):
    ...     result = ops.tanh(torch.ones(3))
    >>> decisions()
    []
    """
    given = {name: value for name, value in locals().items() if value is not None}
    previous = current()
    _activate(replace(previous, **{name: _PARSERS[name](value) for name, value in given.items()}))
    return _Restorer(previous)
