"""Bundles: decisions in one JSON file. A bundle only names things; none of it is ever run."""

import functools
import json
import re
import reprlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timezone
from pathlib import Path

from autoselect.core.errors import InputError, warn_once
from autoselect.core.files import check_replaceable, head_of, not_ours, read_limited
from autoselect.selection.store.decision import FORMAT, Decision, Miss
from autoselect.selection.store.privacy import shareable
from autoselect.selection.store.records import from_json, to_json

MAX_BYTES = 256 * 2**20
# Parsed, a value can take 30 times its size in the file. A full bundle holds about 15 million.
MAX_VALUES = 20_000_000
MAX_DIMENSIONS = 64
#: How a bundle begins, also once a tool has sorted its keys.
START = r'\s*\{\s*("format":\s*\d+,\s*"decisions":|"decisions":\s*\[[\s\S]*"time_us":)'
_OF_A_RACE = ("subject", "device", "dtype", "size", "winner", "tuned_at")


class NotABundle(InputError):
    """It is JSON, though."""

    def __init__(self, path: Path, document: object) -> None:
        super().__init__(f"{path}: not a bundle; `autoselect export` writes one")
        self.path, self.document = path, document


def in_order(decisions: Iterable[Decision]) -> list[Decision]:
    return sorted(decisions, key=lambda d: (d.device, d.kind, d.subject, d.dtype, d.shape, d.id))


def to_text(decisions: Iterable[Decision], misses: Sequence[Miss] = ()) -> str:
    """One line a field and one a candidate, so that a diff shows what changed."""
    blocks = []
    for decision in in_order(decisions):
        record = to_json(shareable(decision))
        candidates = ",\n".join(f"   {json.dumps(c)}" for c in record.pop("candidates"))
        fields = [f'  "{name}": {json.dumps(v, sort_keys=True)},\n' for name, v in record.items()]
        blocks.append(f'\n {{\n{"".join(fields)}  "candidates": [\n{candidates}\n  ]\n }}')
    missed = ",\n".join(f" {json.dumps(to_json(shareable(miss)))}" for miss in misses)
    more = f', "misses": [\n{missed}\n]' if misses else ""
    return f'{{"format": {FORMAT}, "decisions": [{",".join(blocks)}\n]{more}}}\n'


def _check_values(content: bytes, name: object) -> None:
    if sum(map(content.count, (b",", b"[", b"{"))) > MAX_VALUES:
        raise InputError(f"{name}: more than the limit of {MAX_VALUES:,} values")


def to_bytes(decisions: Iterable[Decision]) -> bytes:
    content = to_text(decisions).encode()
    if len(content) > MAX_BYTES:
        raise InputError(f"a bundle holds at most {MAX_BYTES >> 20} MiB; export by op or by device")
    _check_values(content, "the bundle")
    return content


def tuning_time(decision: Decision) -> datetime:
    try:
        time = datetime.fromisoformat(decision.tuned_at.replace("Z", "+00:00"))
    except ValueError:
        raise InputError(f"tuned_at should be an ISO time: {decision.tuned_at[:40]!r}") from None
    return time if time.tzinfo else time.replace(tzinfo=timezone.utc)


def _decision(record: object) -> Decision:
    decision = from_json(Decision, record)
    tuning_time(decision)
    if len(decision.shape) > MAX_DIMENSIONS:
        raise InputError(f"has a shape past the limit of {MAX_DIMENSIONS} dimensions")
    winners = {decision.winner, decision.captured_winner} - {None}
    for winner in map(str, winners):
        if decision.outcome(winner) is None:
            raise InputError(f"names the winner {winner[:40]!r}, which is not a candidate")
    if decision.captured_winner is not None and len(winners - {decision.incumbent}) != 1:
        raise InputError(f"has two winners, of which just one must be {decision.incumbent}")
    if any(len(c.spread_us or (0, 0)) != 2 for c in decision.candidates):
        raise InputError("has a spread_us that is not two numbers")
    return replace(decision, stale=None) if decision.stale else decision


def _parsed(path: Path) -> object:
    content = read_limited(path, MAX_BYTES)
    _check_values(content, path)
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not JSON: {error}") from None


def check_format(document: dict[str, object], path: Path) -> None:
    if document.get("format") != FORMAT:
        found = reprlib.repr(document.get("format"))
        raise InputError(f"{path}: its format is {found}, and this release reads format {FORMAT}")


def _read(path: Path) -> list[Decision]:
    document = _parsed(path)
    if not isinstance(document, dict) or not isinstance(document.get("decisions"), list):
        raise NotABundle(path, document)
    check_format(document, path)
    decisions = []
    for number, record in enumerate(document["decisions"], 1):
        try:
            decisions.append(_decision(record))
        except InputError as error:
            raise InputError(f"{path}, decision {number}: {error}") from None
    return decisions


def read(path: Path) -> list[Decision]:
    """All of a bundle's decisions, or an InputError that says what is wrong with it."""
    with suppress(MemoryError):  # What was read is freed before the message is made.
        return _read(path)
    raise InputError(f"{path}: too large for the memory that this process may use")


def _races(document: object) -> set[str] | None:
    """What tells each decision from any other, in a bundle of any format. None if it is none."""
    if not isinstance(document, dict) or document.keys() - {"misses"} != {"format", "decisions"}:
        return None
    records = document["decisions"]
    if not isinstance(records, list):
        return None
    if not all(isinstance(record, dict) and record.keys() >= {*_OF_A_RACE} for record in records):
        return None
    return {repr([record[name] for name in _OF_A_RACE]) for record in records}


def _races_in(path: Path) -> set[str]:
    """Raises InputError unless the whole file is a bundle: its head may be like another's."""
    with suppress(InputError, MemoryError):
        if (found := _races(_parsed(path))) is not None:
            return found
    raise not_ours(path, "a bundle")


def _begins_as_one(path: Path) -> bool:
    return path.is_file() and bool(re.match(START, head_of(path)))


def check_is_bundle(path: Path) -> None:
    """Refuse any other file with content."""
    check_replaceable(path, "a bundle", START)
    if _begins_as_one(path):
        _races_in(path)


def check_nothing_is_dropped(path: Path, text: str) -> None:
    """A report in JSON is a bundle too, so the one that it replaces may have been exported."""
    if _begins_as_one(path) and (lost := _races_in(path) - (_races(json.loads(text)) or set())):
        raise InputError(
            f"{path} is a bundle, and was left as it is: the report lacks {len(lost)} of its "
            "decisions. Remove it, or name another file"
        )


def files(paths: Iterable[Path]) -> list[Path]:
    """A folder stands for the JSON files in it."""
    found = []
    for path in paths:
        try:
            found += sorted(file for file in path.iterdir() if file.suffix.lower() == ".json")
        except OSError:  # Not a folder, or not readable: reading it will say which.
            found.append(path)
    return found


def index(paths: Iterable[Path]) -> dict[str, list[Decision]]:
    """Decisions by key, earlier bundles first. A bad bundle is skipped whole, with a warning."""
    return _index(tuple((path, _version(path)) for path in files(paths)))


def _version(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size


@functools.lru_cache(maxsize=2)
def _index(versions: tuple[tuple[Path, object], ...]) -> dict[str, list[Decision]]:
    found: dict[str, list[Decision]] = {}
    for path, _ in versions:
        try:
            for decision in read(path):
                found.setdefault(decision.id, []).append(decision)
        except InputError as error:
            warn_once(f"bundle {path}", f"a bundle was skipped: {error}")
    return found
