"""The disk cache as selection sees it: a fault costs one warning, and memory takes over."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from autoselect.core import settings
from autoselect.core.errors import warn_once
from autoselect.precision.verdict import Verdict

if TYPE_CHECKING:
    from autoselect.selection.store.cache import DiskCache

Result = TypeVar("Result")

_verdicts: dict[tuple[Path, str], Verdict] = {}
_unsaved: dict[str, Verdict] = {}


def with_cache(action: "Callable[[DiskCache], Result]") -> Result | None:
    from autoselect.selection.store.cache import DiskCache
    from autoselect.selection.store.database import StoreError

    try:
        return action(DiskCache(settings.current().cache_dir))
    except StoreError as error:
        warn_once("cache", f"{error}. What this process learns is kept in memory only")
        return None


def verdict(name: str, judge: Callable[[], Verdict]) -> Verdict:
    """A verdict does not depend on the shape, so it is computed once and stored."""
    place = (settings.current().cache_dir, name)
    if place not in _verdicts:
        stored = with_cache(lambda cache: cache.get(Verdict, name))
        if stored is None:
            stored = _unsaved[name] = judge()
        _verdicts[place] = stored
    return _verdicts[place]


def save_verdicts() -> None:
    if _unsaved:
        with_cache(lambda cache: cache.put(_unsaved))
        _unsaved.clear()
