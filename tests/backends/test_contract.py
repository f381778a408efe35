"""One contract for every backend. tests/interpreted runs it on the Triton ones with no device."""

import platform
import shutil

import pytest
import torch

from autoselect import configure
from autoselect.backends import backend_for, contract
from autoselect.backends.cpu.backend import CpuBackend
from autoselect.tools.doctor import selftest
from tests.candidates import admit
from tests.catalogue import DTYPES, operands_for, subject_for

DEVICES = [
    "cpu",
    *(pytest.param(kind, marks=getattr(pytest.mark, kind)) for kind in ("cuda", "npu")),
]


@pytest.mark.parametrize("check", contract.CHECKS)
@pytest.mark.parametrize("device", DEVICES)
def test_backend_keeps_the_contract(device, check):
    assert contract.CHECKS[check](backend_for(torch.device(device))) is None


@pytest.mark.parametrize("check", [*selftest.EVERYWHERE, *selftest.ON_A_DEVICE])
@pytest.mark.parametrize("device", DEVICES[1:])
def test_product_works_on_a_real_device(device, check):
    """tests/cli/test_doctor.py runs these on the CPU, and tests/ascend on a stand-in."""
    backend = backend_for(torch.device(device))
    assert selftest.checks_for(backend)[check](backend) is None


def test_self_test_fails_where_torch_ran_instead_of_a_kernel():
    with configure(mode="off"), pytest.raises(contract.ContractError, match="no kernel"):
        selftest.serves_every_layout(backend_for(torch.device("cpu")))


def test_contract_catches_a_kernel_that_writes_one_element_too_many(monkeypatch):
    from autoselect.backends.cpu import backend

    real = backend.kernel_template
    monkeypatch.setattr(
        backend,
        "kernel_template",
        lambda p: real(p).replace("left * sizeof *out0", "(left + 1) * sizeof *out0"),
    )
    with pytest.raises(contract.ContractError, match="wrote outside"):
        contract.computes_ragged_sizes(CpuBackend(), "float32")


@pytest.mark.parametrize("compiler", ["cc -mno-avx", "clang"])
@pytest.mark.slow
def test_portable_vectors_and_clang_pass_the_contract_and_the_gate(compiler, monkeypatch):
    if not shutil.which(compiler.split()[0]) or (
        "avx" in compiler and platform.machine() != "x86_64"
    ):
        pytest.skip(f"{compiler} is not available here")
    monkeypatch.setenv("CC", compiler)
    backend = CpuBackend()
    assert contract.CHECKS
    for check in contract.CHECKS.values():
        check(backend)
    for op, variant in [
        ("exp2", "polynomial"),
        ("rsqrt", "builtin"),
        ("sqrt", "builtin"),
        ("maximum", "propagating"),
    ]:
        for dtype in DTYPES:
            assert admit(subject_for(op, backend, operands_for(op, (64,), dtype)), [variant])[0]
