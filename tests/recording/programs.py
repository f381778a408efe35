"""Small programs, and `run --record` on them."""

import json
import textwrap
from pathlib import Path

from tests import processes

KERNEL = """\
import os, sys
os.environ["TRITON_INTERPRET"] = os.environ.get("INTERPRETS", "1")
import torch, triton
import triton.language as tl


def fill(x, n, N: tl.constexpr = 8, EXTRA: tl.constexpr = None):
    tl.store(x + tl.program_id(0) * N + tl.arange(0, N), n)


k, x = triton.jit(fill), torch.full((4, 8), 31337, dtype=torch.int64)
"""
RECORD = ("run", "--record", "launches.json")


def write(code, head=KERNEL):
    Path("program.py").write_text(head + textwrap.dedent(code))


def run(*arguments, status=0, **variables):
    return processes.cli(*RECORD, *(arguments or ["program.py"]), status=status, env=variables)


def recorded():
    return json.loads(Path("launches.json").read_text())["recorded_kernels"]


def calls_by(*names):
    """Of the only kernel, by the values of these arguments and then the grid."""
    [kernel] = recorded()
    assert (kernel["name"], kernel["file"]) == ("fill", "program.py")
    return {
        (*(launch["arguments"][name] for name in names), *launch["grid"]): launch["calls"]
        for launch in kernel["launches"]
    }
