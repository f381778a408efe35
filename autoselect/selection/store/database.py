"""diskcache, held to inline text, bounded waits and connections that never cross a fork."""

import hashlib
import os
import re
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import diskcache
import filelock

from autoselect.core.errors import warn_once
from autoselect.core.files import private_folder
from autoselect.selection.store.mounts import is_on_a_network
from autoselect.selection.store.ownership import DATABASE_NAME, MARK_NAME, database_folder

Result = TypeVar("Result")

WAIT_S = 3.0
# A record then lies whole within one page, where it can be found if the file is damaged.
_PAGE_BYTES = 32768
_SEAL = re.compile(rb"autoselect1 ([0-9a-f]{32}) (\d{1,9}) ")
_OUR_KEY = re.compile(r"(decision|verdict|miss):[0-9a-f]{32}")

# A child of a fork that inherits an open connection loses its writes when the parent closes it.
_connected = threading.RLock()
os.register_at_fork(
    before=_connected.acquire, after_in_parent=_connected.release, after_in_child=_connected.release
)


class StoreError(OSError):
    """The cache cannot be used now."""


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def _seal(key: str, text: str) -> str:
    content = f"{key} {text}"
    return f"autoselect1 {_checksum(content.encode())} {len(content.encode())} {content}"


def _sealed_records(data: bytes) -> Iterator[tuple[str, str]]:
    for seal in _SEAL.finditer(data):
        content = data[seal.end() : seal.end() + int(seal[2])]
        if _checksum(content) == seal[1].decode():
            key, _, text = content.decode().partition(" ")
            yield key, text


class _TextDisk(diskcache.Disk):  # type: ignore[misc]
    """Never unpickles (CVE-2025-69872), and never opens or deletes a file that a row names."""

    def put(self, key: str) -> tuple[str, bool]:
        return key, True

    def get(self, key: object, raw: bool) -> str:
        return key if isinstance(key, str) else ""

    def store(self, value: str, read: bool, key: object = None) -> tuple[int, int, None, str]:
        return 0, diskcache.core.MODE_RAW, None, value

    def fetch(self, mode: int, filename: object, value: object, read: bool) -> str:
        return value if mode == diskcache.core.MODE_RAW and isinstance(value, str) else ""

    def remove(self, file_path: str) -> None:
        pass


class Connection(diskcache.Cache):  # type: ignore[misc]
    def __init__(self, folder: Path, writing: bool) -> None:
        self._folder = folder
        self._writing = writing
        self._deadline = time.monotonic() + WAIT_S
        self._prepared = False
        # A write-ahead log needs shared memory, so two machines would overwrite each other's.
        self._journal = {"sqlite_journal_mode": "delete"} if is_on_a_network(folder) else {}
        try:
            super().__init__(
                "/",  # diskcache would expand a "$" in the path, so `_sql` sets the real one.
                timeout=WAIT_S,
                disk=_TextDisk,
                eviction_policy="none",
                cull_limit=0,
                sqlite_mmap_size=0,  # A mapped file that is truncated kills the process.
                sqlite_secure_delete=1,  # So that salvage cannot bring back what was cleared.
                **self._journal,
            )
            self._sql("SELECT 1 FROM Cache LIMIT 0")  # Its maker may not have got this far.
        except BaseException:
            self.close()
            raise

    @property
    def _sql(self) -> Callable[..., sqlite3.Cursor]:
        """diskcache retries a locked database for a minute, and writes even to open it."""
        self._directory = str(self._folder)

        # Another program may keep records here too, so no setting that is stored is changed.
        writes = ("UPDATE Settings",) if self._writing else ("INSERT", "UPDATE", "CREATE", "DROP")
        skipped = (*writes, "PRAGMA journal_mode = wal") if self._journal else writes

        def execute(statement: str, *args: Any) -> sqlite3.Cursor:
            if statement.startswith(skipped):
                statement, args = "SELECT NULL", ()
            statement = statement.replace("REPLACE INTO Settings", "IGNORE INTO Settings")
            while True:
                try:
                    connection: sqlite3.Connection = self._con
                    if not self._prepared:
                        connection.text_factory = lambda data: data.decode(errors="replace")
                        connection.execute(f"PRAGMA page_size = {_PAGE_BYTES}")
                        # So that a full temporary folder is no fault of the cache.
                        connection.execute("PRAGMA temp_store = MEMORY")
                        self._prepared = True
                    return connection.execute(statement, *args)
                except sqlite3.OperationalError as error:
                    if "locked" not in str(error):
                        raise
                    if time.monotonic() > self._deadline:
                        raise StoreError(f"another process has held it for {WAIT_S:g} s") from None
                    time.sleep(0.002)

        return execute

    def close(self) -> None:
        self._prepared = False
        if hasattr(self, "_local"):
            super().close()

    def read(self, key: str) -> str | None:  # type: ignore[override,unused-ignore]
        stored = self.get(key)
        if stored is None:
            return None
        text = dict(_sealed_records(stored.encode())).get(key)
        if text is None:
            warn_once("cache", f"a damaged record in {self._folder} was ignored")
        return text

    def keys_mentioning(self, text: str) -> list[str]:
        """Of the records that contain `text`. SQLite scans far faster than they can be decoded."""
        rows = self._sql("SELECT key FROM Cache WHERE instr(value, ?)", (text,))
        return [key for (key,) in rows if isinstance(key, str)]

    def keys_lacking(self, prefix: str, text: str) -> list[str]:
        query = "SELECT key FROM Cache WHERE instr(key, ?) = 1 AND NOT instr(value, ?)"
        return [key for (key,) in self._sql(query, (prefix, text)) if _OUR_KEY.fullmatch(str(key))]

    def write(self, key: str, text: str) -> None:
        self.set(key, _seal(key, text))

    def delete_ours(self) -> None:
        """A record with a damaged seal is known by its key."""
        rows = self._sql("SELECT rowid, key, instr(value, 'autoselect1 ') = 1 FROM Cache")
        for rowid, key, is_sealed in rows.fetchall():
            if is_sealed or (isinstance(key, str) and _OUR_KEY.fullmatch(key)):
                self._sql("DELETE FROM Cache WHERE rowid = ?", (rowid,))


def _is_damage(error: BaseException) -> bool:
    return type(error) is sqlite3.DatabaseError or "file format" in str(error)


@contextmanager
def _connect(folder: Path, writing: bool) -> Iterator[Connection]:
    try:
        connection = Connection(folder, writing)
    except (sqlite3.OperationalError, ValueError) as error:
        if writing or not (isinstance(error, ValueError) or "no such table" in str(error)):
            raise
        connection = Connection(folder, writing=True)  # It is not set up yet.
    try:
        yield connection
    finally:
        connection.close()


def _set_aside_and_salvage(folder: Path, damaged_inode: int) -> None:
    database = folder / DATABASE_NAME
    with filelock.FileLock(folder / "autoselect-repair.lock", timeout=WAIT_S):
        if not database.exists() or database.stat().st_ino != damaged_inode:
            return  # Another process has done it.
        records: dict[str, str] = {}
        aside = f"{DATABASE_NAME}.damaged-{time.time_ns()}"
        for suffix in ("-shm", "-journal", "-wal", ""):
            with suppress(FileNotFoundError):
                kept = Path(f"{database}{suffix}").rename(folder / f"{aside}{suffix}")
                records = dict(_sealed_records(kept.read_bytes())) | records
        with _connect(folder, writing=True) as connection, connection.transact():
            for key, text in records.items():
                connection.write(key, text)
    warn_once(
        "cache",
        f"the cache in {folder} was damaged. It is kept as {aside}, "
        f"and {len(records)} records were recovered from it",
    )


def _with_repair(folder: Path, action: Callable[[Connection], Result], writing: bool) -> Result:
    database = folder / DATABASE_NAME
    inode = database.stat().st_ino if database.exists() else -1
    try:
        with _connect(folder, writing) as connection:
            return action(connection)
    except sqlite3.DatabaseError as error:
        if not _is_damage(error):
            raise
    (folder / MARK_NAME).touch()
    _set_aside_and_salvage(folder, inode)
    with _connect(folder, writing) as connection:
        return action(connection)


def use(
    folder: Path, action: Callable[[Connection], Result], writing: bool = False
) -> Result | None:
    """Run `action` on a fresh connection, repairing a damaged file first. Raises StoreError.

    Reading creates no database, and gives None where there is none.
    """
    try:
        with _connected:
            ours = database_folder(folder, WAIT_S)
            if writing and not (ours / MARK_NAME).exists():
                private_folder(ours)
                (ours / MARK_NAME).touch()
            exists = writing or (ours / DATABASE_NAME).exists()
            return _with_repair(ours, action, writing) if exists else None
    except (OSError, sqlite3.Error, diskcache.Timeout, ValueError) as error:
        raise StoreError(f"the cache in {folder} cannot be used: {error}") from error
