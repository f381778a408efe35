"""Stand-ins for hardware that is absent. No time taken through one is ever a measurement."""

from autoselect.backends.targets import a3


def triton_backend(monkeypatch, **options):
    """The backend of whichever Triton is installed, on CPU tensors."""
    if a3.is_installed():
        from tests.stand_ins.ascend import npu_backend

        return npu_backend(monkeypatch, **options)
    from tests.stand_ins.cuda import cuda_backend

    return cuda_backend(monkeypatch, "cpu:0")
