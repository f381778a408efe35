"""The compiled libraries that are kept in the cache folder."""

import hashlib
import re
from contextlib import suppress
from pathlib import Path

from autoselect.core.files import private_folder, write_atomically

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def with_checksum(library: bytes) -> bytes:
    """The loader ignores what follows a library's last section."""
    return library + hashlib.sha256(library).digest()


def library_path(cache_dir: Path, name: str) -> Path:
    return cache_dir / "kernels" / f"{name}.so"


def read_intact(path: Path) -> bytes | None:
    """Mapping a truncated library kills the process, so a file is checked before it is loaded."""
    with suppress(OSError):
        file = path.read_bytes()
        if file == with_checksum(file[:-_CHECKSUM_BYTES]):
            return file
    return None


def save(path: Path, file: bytes) -> None:
    with suppress(OSError):  # The library is loaded, and the store warns of such a folder.
        private_folder(path.parent)
        write_atomically(path, file, durable=False)


def remove_libraries(cache_dir: Path) -> None:
    """Ours are known by their names and their checksums. The folder may hold other files."""
    for path in (cache_dir / "kernels").glob("*.so"):
        if re.fullmatch("(kernel|warm_path)_[0-9a-f]{32}", path.stem) and read_intact(path):
            path.unlink(missing_ok=True)
