"""Which folder holds our database. Every diskcache is called cache.db, so one may not be ours."""

import sqlite3
from contextlib import closing
from pathlib import Path

DATABASE_NAME = "cache.db"
#: Made before the database, so that even a half-made or a ruined one is known as ours.
MARK_NAME = "autoselect.tag"
_SUBFOLDER = "autoselect-cache"
# Caches with no mark are known by this setting, which is not one of diskcache's own.
_SETTING = "sqlite_secure_delete"


def _has_our_setting(database: Path, wait_s: float) -> bool:
    try:
        with closing(sqlite3.connect(database, timeout=wait_s)) as connection:
            query = "SELECT 1 FROM Settings WHERE key = ?"
            return bool(connection.execute(query, (_SETTING,)).fetchall())
    except sqlite3.DatabaseError as error:
        if str(error).startswith("no such"):
            return False
        if type(error) is not sqlite3.DatabaseError and "file format" not in str(error):
            raise
    with database.open("rb") as damaged:
        return _SETTING.encode() in damaged.read(2**20)


def database_folder(folder: Path, wait_s: float) -> Path:
    """`folder` itself, or one inside it if another program's cache.db is there."""
    database, inner = folder / DATABASE_NAME, folder / _SUBFOLDER
    if (inner / MARK_NAME).exists():
        return inner
    # In this order, since another process may be making both.
    is_free = not database.exists() or (folder / MARK_NAME).exists()
    return folder if is_free or _has_our_setting(database, wait_s) else inner
