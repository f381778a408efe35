"""Checks that read package metadata only. A broken torch_npu breaks `import torch` itself."""

import base64
import hashlib
import re
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata

PACKAGES = ("torch", "triton", "triton-ascend", "torch-npu", "ascendnpu-ir", "pybind11", "numpy")
# triton-ascend release: the torch and the CANN that it was built for.
PAIRINGS = {"3.2.0": ("2.7.1", "8.5.0")}


@dataclass(frozen=True)
class Problem:
    what: str
    fix: str


def versions() -> dict[str, str]:
    found = {}
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def release(version: str) -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", version)[:3])


def _files_are_intact(package: str) -> bool:
    """Both Tritons install these, so the one that came second has changed the other's."""
    for file in metadata.files(package) or []:
        if str(file) in ("triton/__init__.py", "triton/runtime/jit.py") and file.hash:
            try:
                actual = hashlib.new(file.hash.mode, file.read_binary()).digest()
            except OSError:
                return False
            if base64.urlsafe_b64encode(actual).rstrip(b"=").decode() != file.hash.value:
                return False
    return True


def _triton_problems(found: dict[str, str]) -> list[Problem]:
    ascend = found.get("triton-ascend")
    if ascend is None:
        if "torch-npu" in found:
            fix = "pip uninstall -y triton; pip install triton-ascend pybind11"
            return [Problem("torch_npu is installed, but triton-ascend is not", fix)]
        return (
            [] if "triton" in found else [Problem("Triton is not installed", "pip install triton")]
        )
    problems = []
    if not _files_are_intact("triton-ascend"):
        fix = f"pip uninstall -y triton triton-ascend; pip install triton-ascend=={ascend}"
        problems.append(Problem("triton has overwritten triton-ascend's files", fix))
    if "pybind11" not in found:
        problems.append(
            Problem("triton-ascend needs pybind11, but does not say so", "pip install pybind11")
        )
    return problems


def package_problems(found: dict[str, str]) -> list[Problem]:
    if "torch" not in found:
        return [Problem("torch is not installed", "pip install torch")]
    problems = _triton_problems(found)
    torch, npu = found["torch"], found.get("torch-npu")
    if release(torch) < (2, 7):
        problems.append(Problem(f"torch {torch} is older than 2.7", "pip install 'torch>=2.7'"))
    paired = PAIRINGS.get(found.get("triton-ascend", ""))
    if npu and release(npu) != release(torch):
        wanted = paired[0] if paired else ".".join(map(str, release(npu)))
        fix = f"pip install torch=={wanted} torch-npu=={wanted}"
        problems.append(Problem(f"torch_npu {npu} does not match torch {torch}", fix))
    elif npu and paired and release(npu) != release(paired[0]):
        what = f"triton-ascend {found['triton-ascend']} pairs with torch_npu {paired[0]}, not {npu}"
        problems.append(Problem(what, f"pip install torch=={paired[0]} torch-npu=={paired[0]}"))
    return problems


def cann_problems(found: dict[str, str], cann: str | None) -> list[Problem]:
    paired = PAIRINGS.get(found.get("triton-ascend", ""))
    if cann and paired and release(cann)[:2] != release(paired[1])[:2]:
        what = f"triton-ascend {found['triton-ascend']} pairs with CANN {paired[1]}, not {cann}"
        return [Problem(what, f"install CANN {paired[1]}, or the triton-ascend built for {cann}")]
    return []
