"""Keeps absolute paths and the values of callers' tensors out of what is stored or shared."""

import re
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import TypeVar

from autoselect.selection.store.decision import Decision, Miss, Outcome

Record = TypeVar("Record")

WITHHELD = "a result was wrong or imprecise (the values may be the caller's, and are left out)"
_PART = r"""/[^/\s'"`:;,()<>\[\]]+"""
# Not in the middle of a word, a URL or a quotient.
_START = r"(?:file://|(?<=-[IL])|(?<![\w)\]/.~]))"
# Between quotes a path may hold spaces.
_QUOTED = r"""(?<=['"\u2018])/[^/\s'"][^'"\u2019\n]{1,4096}(?=['"\u2019])"""


def _own_folders() -> list[Path]:
    """The working folder, then the home. Containers start in the root, which hides nothing."""
    folders = []
    for find in (Path.cwd, Path.home):
        with suppress(OSError, RuntimeError):
            folders.append(find())
    return [folder for folder in folders if folder.name]


def relative_path(name: str) -> str:
    """From the folder of installed packages, the working folder, or the file's top package.

    Any other file keeps only its name. `name` may end in a line number.
    """
    if not name.startswith("/"):
        return name
    if installed := re.fullmatch(r".*/(?:site|dist)-packages/(.+)", name):
        return installed[1]
    path = Path(name)
    with suppress(OSError, ValueError):
        if (here := Path.cwd()).name and path.is_relative_to(here):
            return str(path.relative_to(here))
    with suppress(OSError, ValueError):
        packages = list(takewhile(lambda p: p.name and (p / "__init__.py").exists(), path.parents))
        return "/".join(path.parts[-1 - len(packages) :]).lstrip("/")
    return path.name


def with_relative_paths(message: str) -> str:
    if "/" not in message:
        return message
    # These two may hold spaces too.
    top = "|".join([*(re.escape(str(folder)) for folder in _own_folders()), _PART])
    pattern = rf"({_QUOTED})|{_START}((?:{top})(?:{_PART})+)"
    return re.sub(pattern, lambda found: relative_path(found[1] or found[2]), message)


def _may_quote_the_caller(decision: Decision, outcome: Outcome) -> bool:
    """An op's own gate, which calls its probes x, comes before any timing. Other checks do not."""
    if decision.examples_are_probes or outcome.example is None:
        return False
    was_timed = outcome.time_us is not None or outcome.device_time_us is not None
    return was_timed or not outcome.example.input.startswith("x=")


def _outcome(decision: Decision, outcome: Outcome) -> Outcome:
    if _may_quote_the_caller(decision, outcome):
        return replace(outcome, reason=WITHHELD, example=None)
    reason = outcome.reason and with_relative_paths(outcome.reason)
    return outcome if reason == outcome.reason else replace(outcome, reason=reason)


def shareable(record: Record) -> Record:
    """The same record under the same key, with nothing private in it."""
    if not isinstance(record, Decision | Miss):
        return record
    changes: dict[str, object] = {"location": record.location and relative_path(record.location)}
    if isinstance(record, Decision):
        changes["candidates"] = tuple(_outcome(record, outcome) for outcome in record.candidates)
    is_clean = all(getattr(record, name) == value for name, value in changes.items())
    return record if is_clean else replace(record, **changes)  # type: ignore[arg-type]
