"""Whether other machines may have a folder open too, as with a home folder on a cluster."""

import functools
import re
from contextlib import suppress
from pathlib import Path

MOUNTS = Path("/proc/self/mounts")
_NETWORK_TYPE = re.compile(
    r"nfs4?|cifs|smb3|9p|afs|beegfs|ceph|gfs2|gpfs|lustre|ocfs2|panfs|virtiofs|wekafs|fuse(\..+)?"
)


@functools.cache
def is_on_a_network(folder: Path) -> bool:
    types = {}
    with suppress(OSError):
        for line in MOUNTS.read_text(errors="surrogateescape").split("\n")[:-1]:
            _, point, kind, *_ = line.split(" ")
            # A space in a name is written \040.
            types[Path(re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), point))] = kind
    real = folder.resolve()
    kind = next((types[place] for place in (real, *real.parents) if place in types), "")
    return bool(_NETWORK_TYPE.fullmatch(kind))
