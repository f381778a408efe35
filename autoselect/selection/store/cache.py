"""Typed records in the disk cache. Each kind of record has a key prefix of its own."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar, cast

from autoselect.precision.verdict import Verdict
from autoselect.selection.store import database
from autoselect.selection.store.database import Connection, StoreError
from autoselect.selection.store.decision import Decision, Miss
from autoselect.selection.store.privacy import shareable
from autoselect.selection.store.records import from_json, to_json

Record = TypeVar("Record")

_cleaned: set[Path] = set()


def _key(kind: type, name: str) -> str:
    return f"{kind.__name__.lower()}:{name}"


def _read(connection: Connection, kind: type[Record], key: str) -> Record | None:
    text = connection.read(key)
    try:
        return None if text is None else from_json(kind, json.loads(text))
    except ValueError:
        return None


def _write(connection: Connection, name: str, record: object) -> None:
    connection.write(_key(type(record), name), json.dumps(to_json(record), allow_nan=False))


def _keys(connection: Connection, kind: type, mentioning: str | None) -> list[str]:
    stored = connection.keys_mentioning(mentioning) if mentioning else connection
    return [key for key in stored if key.startswith(_key(kind, ""))]


def _clean_old_records(connection: Connection) -> None:
    """Earlier releases stored absolute paths, and rejections that quote the caller's tensors."""
    decisions = connection.keys_lacking(_key(Decision, ""), '"examples_are_probes"')
    misses = _keys(connection, Miss, '"location": "/')
    # A region is probed with the caller's scalars. A verdict that is still wanted is made again.
    for key in _keys(connection, Verdict, '"input": ') if decisions else []:
        connection.delete(key)
    for kind, keys in ((Decision, decisions), (Miss, misses)):
        for key in keys:
            with connection.transact():  # One each, so that other processes need not wait.
                if record := _read(connection, kind, key):
                    _write(connection, key.partition(":")[2], shareable(record))


class DiskCache:
    """Every method may raise StoreError. Reading never creates a cache."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def get(self, kind: type[Record], name: str) -> Record | None:
        return database.use(self.folder, lambda c: _read(c, kind, _key(kind, name)))

    def all(self, kind: type[Record], mentioning: str | None = None) -> list[Record]:
        def read_all(connection: Connection) -> list[Record]:
            keys = _keys(connection, kind, mentioning)
            return [r for key in keys if (r := _read(connection, kind, key)) is not None]

        return database.use(self.folder, read_all) or []

    def change(self, action: Callable[[Connection], Record]) -> Record:
        def transaction(connection: Connection) -> Record:
            with connection.transact():
                return action(connection)

        result = database.use(self.folder, transaction, writing=True)
        if self.folder not in _cleaned:
            _cleaned.add(self.folder)
            with suppress(StoreError):  # The next process goes on with it.
                database.use(self.folder, _clean_old_records, writing=True)
        return cast(Record, result)

    def put(self, records: Mapping[str, Any]) -> None:
        def write_all(connection: Connection) -> None:
            for name, record in records.items():
                _write(connection, name, shareable(record))

        self.change(write_all)

    def remove(self, kind: type, name: str) -> None:
        self.change(lambda connection: connection.delete(_key(kind, name)))

    def publish(
        self, decisions: list[Decision], outranks: Callable[[Decision, Decision], bool]
    ) -> list[Decision]:
        """Store each unless `outranks(stored, offered)`. Returns those that now stand."""

        def merge(connection: Connection, offered: Decision) -> Decision:
            stored = _read(connection, Decision, _key(Decision, offered.id))
            if stored is not None and outranks(stored, offered):
                return stored
            _write(connection, offered.id, offered)
            return offered

        return self.change(lambda connection: [merge(connection, shareable(d)) for d in decisions])

    def clear(self) -> int:
        """Remove our records, and no other program's. Counts decisions."""
        count = len(self.all(Decision))
        if database.use(self.folder, lambda _: True):
            self.change(Connection.delete_ours)
        return count
