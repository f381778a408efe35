"""Checks that read package metadata only. A broken torch_npu breaks `import torch` itself."""

import base64
import hashlib
import re
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata

PACKAGES = (
    *("torch", "triton", "triton-ascend", "torch-npu", "ascendnpu-ir", "pybind11", "numpy"),
    *("vllm", "vllm-ascend"),
)
# torch_npu and triton-ascend each pair with a CANN release, and not with each other. Sources:
# torch_npu's COMPATIBILITY.md, and the pins of vllm-ascend's releases up to 0.35.0rc1.
BUILT_FOR_CANN = {
    "triton-ascend": {"8.5": ["3.2.0"], "9.0": ["3.2.1"], "9.1": ["3.2.2"], "9.2": ["3.6.0"]},
    "torch-npu": {
        "8.3": ["2.7.1", "2.8.0"],
        "8.5": ["2.7.1.post2", "2.8.0.post2", "2.9.0"],
        "9.0": ["2.7.1.post4", "2.8.0.post4", "2.9.0.post2", "2.10.0", "2.10.0.post2"],
        "9.1": ["2.7.1.post8", "2.9.0.post6", "2.10.0.post4", "2.11.0", "2.12.0"],
        "9.2": ["2.13.0.post1"],
    },
}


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
            fix = "pip uninstall -y triton; install pybind11, and the triton-ascend for your CANN"
            return [Problem("torch_npu is installed, but triton-ascend is not", fix)]
        return (
            [] if "triton" in found else [Problem("Triton is not installed", "pip install triton")]
        )
    problems = []
    if not _files_are_intact("triton-ascend"):
        # PyPI lacks the later releases, so nothing is removed before the wheel is at hand.
        fix = (
            f"pip install --force-reinstall --no-deps triton-ascend=={ascend}, "
            "from the index or the wheel that it came from"
        )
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
    if npu and release(npu) != release(torch):
        fix = f"pip install torch=={'.'.join(map(str, release(npu)))}"
        problems.append(Problem(f"torch_npu {npu} does not match torch {torch}", fix))
    return problems


def cann_problems(found: dict[str, str], cann: str | None) -> list[Problem]:
    """Only of releases that are listed, so that a newer stack is never told to go back."""
    here = ".".join(map(str, release(cann or "")[:2]))
    problems = []
    for package, by_cann in BUILT_FOR_CANN.items():
        if release(here) > max(map(release, by_cann)):
            continue
        version = found.get(package, "").partition("+")[0]
        needed = next((name for name, versions in by_cann.items() if version in versions), here)
        if here and needed != here:
            # The same torch if it can be, since the rest of the host was built against it.
            others = by_cann.get(here, [])
            fitting = [other for other in others if release(other) == release(version)] or others
            fix = (
                f"install CANN {needed}, or {package} {' or '.join(fitting) or f'for CANN {here}'}"
            )
            problems.append(Problem(f"{package} {version} is for CANN {needed}, not {cann}", fix))
    return problems
