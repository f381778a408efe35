"""Packages of kernels, written to disk for one test."""

import importlib
import sys
import uuid

HEADER = "import triton\nimport triton.language as tl\n"
KERNELS = """
@triton.jit
def halved_power(v):
    return tl.exp2(v) * 0.5


@triton.jit
def power(x, N: tl.constexpr):
    lanes = tl.program_id(0) * N + tl.arange(0, N)
    tl.store(x + lanes, halved_power(tl.load(x + lanes)))


@triton.jit
def twice(x, N: tl.constexpr):
    power(x, N)
    power(x, N)
"""


def write_package(folder, monkeypatch, name=None, **modules):
    """Only its `__init__` is imported. Selection is for good, so each has a name of its own."""
    name = name or f"library_{uuid.uuid4().hex}"
    (folder / name).mkdir()
    for module, source in {"__init__": "", **modules}.items():
        (folder / name / f"{module}.py").write_text(source and HEADER + source)
    monkeypatch.syspath_prepend(folder)
    return importlib.import_module(name)


def submodule(package, name):
    return importlib.import_module(f"{package.__name__}.{name}")


def is_imported(package, name):
    return f"{package.__name__}.{name}" in sys.modules
