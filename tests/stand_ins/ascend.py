"""triton-ascend's real launch path, with only the device and CANN's last stage stood in for.

A launch runs the compiled HIVM on the CPU.
"""

import functools
import os
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
import triton

from autoselect.backends.npu import NpuBackend
from autoselect.backends.targets.hivm.machine import Kernel
from tests.stand_ins import habits
from tests.stand_ins.api import DeviceApi

# bishengir-compile hands its HIVM to CANN's hivmc. This one passes it on as the "binary".
_HIVMC = """#!/bin/sh
[ "$1" = --version ] && { echo 0.2.0; exit; }
while [ $# -gt 0 ]; do
    case "$1" in -o) output=$2; shift ;; *.mlir) input=$1 ;; esac
    shift
done
for name in "$output" "${output%.o}.o" "${output%.o}_reloc.o"; do
    sed -e '/^#loc/d' -e 's/ loc(.*//' "$input" > "$name"
done
"""


def _put_compilers_on_path(monkeypatch):
    import ascendnpuir

    folder = Path(tempfile.mkdtemp())
    (folder / "hivmc").write_text(_HIVMC)
    (folder / "hivmc").chmod(0o755)
    real = Path(ascendnpuir.__file__).parent / "bin"
    monkeypatch.setenv("PATH", os.pathsep.join([str(folder), str(real), os.environ["PATH"]]))


def _install_driver(monkeypatch, api, vector_cores):
    chip = SimpleNamespace(
        get_arch=lambda: api.name,
        get_aicore_num=lambda: vector_cores // 2,
        load_kernel_binary=lambda name, hivm, *_: (1, hivm.decode(), 0, 0),
    )
    from triton.backends.ascend.driver import NPUUtils

    # The real one compiles a module against CANN's headers.
    monkeypatch.setattr(NPUUtils, "__init__", lambda self: setattr(self, "npu_utils_mod", chip))
    monkeypatch.delattr(NPUUtils, "instance", raising=False)
    from triton.backends.compiler import GPUTarget

    stand_in = SimpleNamespace(
        get_current_target=lambda: GPUTarget("npu", api.name, 0),
        get_current_device=api.current_device,
        get_current_stream=lambda device: 0,
        launcher_cls=api.launcher,
        utils=NPUUtils(),
    )
    monkeypatch.setattr(triton.runtime.driver, "active", stand_in)


_kernel = functools.lru_cache(maxsize=64)(Kernel)


def npu_backend(monkeypatch, index=0, vector_cores=48, computes=True):
    """Its tensors are CPU tensors: no torch here can make any other."""
    api = DeviceApi("Ascend910_9382")
    if computes:
        api.execute = lambda hivm, grid, arguments: _kernel(hivm).launch(grid, *arguments)
    api.timeline.install(monkeypatch)
    habits.allocate_row_major(monkeypatch)
    api.utils = SimpleNamespace(
        get_cann_version=lambda module: "8.5.0", is_support_inf_nan=lambda: True
    )
    torch_npu = SimpleNamespace(
        __version__="2.7.1", npu=api, get_npu_format=lambda tensor: getattr(tensor, "npu_format", 2)
    )
    monkeypatch.setitem(sys.modules, "torch_npu", torch_npu)
    _put_compilers_on_path(monkeypatch)
    _install_driver(monkeypatch, api, vector_cores)
    return NpuBackend(torch.device("cpu", index))
