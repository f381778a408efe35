import pytest


@pytest.fixture
def npu(monkeypatch):
    from tests.stand_ins.ascend import npu_backend

    return npu_backend(monkeypatch)
