"""The CPU kernels for processors that this machine is not."""

import platform
import shutil
import subprocess

import numpy as np
import pytest
import torch

from autoselect.backends import backend_for
from autoselect.backends.cpu import compiler, source
from autoselect.selection.recipe import Candidate, Pick
from tests.catalogue import DTYPES, subject_for

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="these build from x86-64")

CASES = [
    (op, variant, dtype)
    for op, variant in [("exp2", "polynomial"), ("log", "builtin"), ("sqrt", "builtin")]
    for dtype in DTYPES
]
COUNT = 2**16 - 3
MAIN = """
long read(int, void *, unsigned long), write(int, const void *, unsigned long);
static void run(int (*kernel)(const plan *, const slot *), long size) {
    static char in[4 * COUNT], out[4 * COUNT];
    static long fields[] = {
        1, COUNT, 0, 1, 0, 0, 0, 1, 1, 0, 0, 1, 0, 0, 0, (long)launch, 4, 0, 1, 0};
    for (long got = 0; got < size * COUNT;) got += read(0, in + got, size * COUNT - got);
    kernel((const plan *)fields, (slot[]){{out}, {in}});
    for (long put = 0; put < size * COUNT;) put += write(1, out + put, size * COUNT - put);
}
"""


def cases():
    for op, variant, dtype in CASES:
        x = (
            torch.arange(COUNT)
            .to(torch.int16)
            .view(torch.bfloat16 if dtype.itemsize == 4 else dtype)
        )
        subject = subject_for(op, backend_for(x.device), [x.to(dtype)])
        yield subject, subject.build([Candidate((Pick(variant),))])[0]


def build(tmp_path, *command):
    code, calls = compiler.prelude() + f"#define COUNT {COUNT}\n{MAIN}", ""
    for number, (subject, built) in enumerate(cases()):
        code += source.exported(f"k{number}", source.kernel_template(built.program))
        calls += f"run(k{number}, {subject.operands[0].element_size()});"
    code += f"int main(void) {{ {calls} return 0; }}"
    flags = [
        "-O2",
        "-fwrapv",
        "-ffp-contract=fast",
        "-static",
        "-x",
        "c",
        "-",
        "-o",
        tmp_path / "a",
    ]
    subprocess.run([*command, *flags], input=code, text=True, check=True)
    return tmp_path / "a"


def test_avx512_kernels_compile_to_full_width_vectors(tmp_path):
    assert "zmm" in build(tmp_path, "cc", "-march=skylake-avx512", "-S").read_text()
    assert build(tmp_path, "cc", "-march=skylake-avx512", "-c").stat().st_size


def test_neon_kernels_give_this_machines_values_under_emulation(tmp_path):
    if not (shutil.which("aarch64-linux-gnu-gcc") and shutil.which("qemu-aarch64")):
        pytest.skip("needs gcc-aarch64-linux-gnu and qemu-user")
    inputs = b"".join(s.operands[0].view(torch.uint8).numpy().tobytes() for s, _ in cases())
    command = ["qemu-aarch64", build(tmp_path, "aarch64-linux-gnu-gcc")]
    output = subprocess.run(command, input=inputs, capture_output=True, check=True).stdout
    for subject, built in cases():
        [native] = built.run(subject.operands, subject.layout, {"threads": 1})
        own, output = output[: native.nbytes], output[native.nbytes :]
        emulated = torch.from_numpy(np.frombuffer(own, np.uint8).copy()).view(native.dtype)
        torch.testing.assert_close(
            emulated, native, atol=0, rtol=torch.finfo(native.dtype).eps, equal_nan=True
        )
