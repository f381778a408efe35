"""The attention example's candidates, built by a real compiler that has no device."""

import functools

import torch

from autoselect.kernel import live
from autoselect.kernel.devices import Accelerator
from autoselect.kernel.reach import find_reach
from autoselect.kernel.sandbox import Sandbox
from autoselect.kernel.subject import KernelSubject
from examples.attention import attention_kernel
from tests.candidates import build

CANDIDATES = [
    "exp2#1:fp32=exp_ln2",
    "exp2#1:fp32=polynomial, exp2#2:fp32=polynomial",
    "normalise#1:fp32=reciprocal",
    "log2#1:fp32=log_log2e",
    "log2#1:fp32=polynomial",
    "exp2#2:fp32=exp_ln2, normalise#1:fp32=reciprocal, log2#1:fp32=log_log2e",
]


def compile_candidates(backend):
    names = ("queries", "keys", "values", "output")
    given = dict(zip(names, torch.randn(4, 2, 64, 32).half(), strict=True))
    given |= {"log_totals": torch.empty(2, 64), "scale": 0.2, "length": 64}
    given |= {"WIDTH": 32, "BLOCK": 32}
    jit, grid = attention_kernel.fn, (2, 2)
    functions = live.read_kernel(jit)
    subject = KernelSubject(jit, functions, Accelerator(backend), given, {}, grid, "default")
    reach = functools.partial(find_reach, functions[0], given, grid)
    subject.sandbox = Sandbox(given, 2**30, reach)
    seen = subject.observe()
    found = [{s.dtypes for s in seen[site]} for site in subject.sites.values()]
    assert found == [{("float32",)}] * 9, found
    return [subject.machine_code(built, {}) for built in build(subject, CANDIDATES)]
