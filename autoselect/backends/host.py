"""Facts about this machine's processor and memory."""

import functools
import platform
from contextlib import suppress
from pathlib import Path

_USUAL_CACHE_BYTES = 2**25


def _fields(path: str) -> dict[str, str]:
    """The first block of a /proc file. Later blocks repeat it for each core."""
    fields = {}
    with suppress(OSError), Path(path).open() as lines:
        for line in lines:
            if not line.strip():
                break
            name, _, value = line.partition(":")
            fields[name.strip()] = value.strip()
    return fields


def processor() -> tuple[str, str]:
    """Its name, and its instruction set, which virtual machines vary under one name."""
    info = _fields("/proc/cpuinfo")
    name = info.get("model name") or f"{platform.machine()} {info.get('CPU part', '')}".strip()
    generation = [info.get(field, "") for field in ("cpu family", "model", "CPU implementer")]
    features = (info.get("flags") or info.get("Features", "")).split()
    # The other flags change with microcode and kernel updates, and no kernel depends on them.
    wanted = ("sse", "ssse", "avx", "amx", "fma", "f16c", "bmi", "asimd", "sve", "fphp", "bf16")
    return name, " ".join([*generation, *sorted(f for f in features if f.startswith(wanted))])


@functools.cache
def largest_cache_bytes() -> int:
    sizes = []
    for path in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size"):
        with suppress(OSError, ValueError):
            sizes.append(int(path.read_text().strip().removesuffix("K")) * 1024)
    return max(sizes, default=_USUAL_CACHE_BYTES)


def free_bytes() -> int:
    free = int(_fields("/proc/meminfo").get("MemAvailable", f"{2**40} kB").split()[0]) * 1024
    group = Path("/sys/fs/cgroup")
    with suppress(OSError, ValueError, KeyError):  # No limit is set, which reads as "max".
        limit, used = (int((group / f"memory.{n}").read_text()) for n in ("max", "current"))
        stats = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
        free = min(free, limit - used + int(stats["inactive_file"]))
    return free
