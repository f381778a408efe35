"""Reading files within a limit, and writing them whole and over nothing but our own."""

import csv
import os
import re
import secrets
import stat
from collections.abc import Iterable
from contextlib import suppress
from importlib import resources
from pathlib import Path

from autoselect.core.errors import InputError


def private_folder(path: Path) -> None:
    """Create a folder, and any missing above it, that only this user can write into."""
    for folder in (*reversed(path.parents), path):
        if not folder.is_dir():
            folder.mkdir(mode=0o700, exist_ok=True)


def _copy_access(replaced: Path, draft: int) -> None:
    # Only root may give a file away, and some file systems keep neither owners nor modes.
    with suppress(FileNotFoundError):
        old = replaced.stat()
        for owner in (-1, old.st_uid):
            with suppress(OSError):
                os.fchown(draft, owner, old.st_gid)
        if os.fstat(draft).st_mode != old.st_mode:
            os.fchmod(draft, stat.S_IMODE(old.st_mode))


def head_of(path: Path) -> str:
    with path.open("rb") as file:
        return file.read(2**16).decode("utf-8-sig", errors="replace")


def not_ours(path: Path, kind: str) -> InputError:
    return InputError(
        f"{path} is not {kind} of ours, and was left as it is; remove it, or name another file"
    )


def check_replaceable(path: Path, kind: str, start: str, inputs: Iterable[Path] = ()) -> None:
    """Refuse an input, and any other file with content whose head does not match `start`."""
    if not path.is_file():
        return
    if any(source.is_file() and path.samefile(source) for source in inputs):
        raise InputError(f"{path} is being read, and was left as it is; write to another file")
    head = head_of(path)
    if head.strip() and not re.match(start, head):
        raise not_ours(path, kind)


def write_atomically(path: Path, content: bytes, durable: bool = True) -> None:
    if path.exists() and not path.is_file():  # Such as /dev/stdout, which must not be replaced.
        path.write_bytes(content)
        return
    target = path.resolve()
    draft = target.with_name(f".{secrets.token_hex(8)}.part")
    try:
        with draft.open("xb") as file:
            _copy_access(target, file.fileno())
            file.write(content)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:  # It would name the draft, which the caller has never heard of.
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        with suppress(OSError):
            draft.unlink()


def read_limited(path: Path, limit: int) -> bytes:
    """A user's file, refused as soon as it proves longer than `limit`."""
    try:
        with path.open("rb") as file:
            too_long = os.fstat(file.fileno()).st_size > limit
            content = b"" if too_long else file.read(limit + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    if too_long or len(content) > limit:
        raise InputError(f"{path}: larger than the limit of {limit >> 20} MiB")
    return content


def read_table(name: str) -> list[dict[str, str]]:
    """One of the tables of published figures in `data/`. A comment in each names its source."""
    lines = (resources.files("autoselect") / "data" / name).read_text().splitlines()
    return list(csv.DictReader(line for line in lines if not line.startswith("#")))
