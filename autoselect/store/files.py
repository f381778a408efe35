"""Reading files within a limit, and writing them so that nobody sees half of one."""

import os
import secrets
from contextlib import suppress
from pathlib import Path

from autoselect.errors import InputError


def private_folder(path: Path) -> None:
    """Create a folder, and any missing above it, that only this user can write into."""
    for folder in (*reversed(path.parents), path):
        if not folder.is_dir():
            folder.mkdir(mode=0o700, exist_ok=True)


def write_atomically(path: Path, content: bytes, durable: bool = True) -> None:
    if path.exists() and not path.is_file():  # Such as /dev/stdout, which must not be replaced.
        path.write_bytes(content)
        return
    target = path.resolve()
    draft = target.with_name(f".{secrets.token_hex(8)}.part")
    try:
        with draft.open("xb") as file:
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
