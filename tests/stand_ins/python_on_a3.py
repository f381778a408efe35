"""Python, with every CPU tensor's kernels on the stand-in A3. It takes `-m` or `-c`."""

import runpy
import sys

import pytest
import torch

from autoselect import backends
from autoselect.selection import race
from tests import scripted
from tests.stand_ins import vendor
from tests.stand_ins.ascend import npu_backend

ONE_SETTING = {"block": [4096], "programs": [1], "multibuffer": [1]}

if __name__ == "__main__":
    patch = pytest.MonkeyPatch()
    npu = npu_backend(patch)
    vendor.install(patch)
    if "pytest" in sys.argv:  # The device's tests name it. Dynamo would then want `torch.npu`.
        torch.utils.rename_privateuse1_backend("npu")
    patch.setattr(backends, "backend_for", lambda device: npu)
    patch.setattr(backends, "is_present", lambda kind: kind != "cuda")
    patch.setattr(backends, "best_device", lambda: torch.device("cpu"))
    patch.setattr(npu, "launch_space", lambda _: ONE_SETTING)
    race.wall_clock = race.device_clock = (
        scripted.clock()
    )  # The stand-in's does not see torch's ops.
    option, subject, *rest = sys.argv[1:]
    sys.argv = [subject, *rest]
    if option == "-m":
        runpy.run_module(subject, run_name="__main__", alter_sys=True)
    else:
        exec(subject)
