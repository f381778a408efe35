import numpy as np
import pytest

from tests.stand_ins import triton_backend


@pytest.fixture(autouse=True)
def quiet_numpy():
    with np.errstate(all="ignore"):
        yield


@pytest.fixture
def interpreted(monkeypatch):
    """The installed Triton's backend, with its kernels run by the interpreter."""
    backend = triton_backend(monkeypatch, vector_cores=4)
    # The interpreter compiles nothing, so the printed source stands for the machine code.
    monkeypatch.setattr(
        "autoselect.backends.triton_backend.TritonKernel.machine_code",
        lambda kernel, layout, settings: backend.source(kernel._program),
    )
    return backend
