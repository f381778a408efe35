"""Where torch_npu differs from torch, put on CPU tensors."""

from contextlib import contextmanager

import torch

from autoselect.catalogue import definition


def _row_major(allocate):
    return lambda x, **options: allocate(x, **options | {"memory_format": torch.contiguous_format})


def allocate_row_major(monkeypatch):
    monkeypatch.setattr(torch, "empty_like", _row_major(torch.empty_like))
    monkeypatch.setattr(torch.Tensor, "clone", _row_major(torch.Tensor.clone))


@contextmanager
def gelu_is_the_tanh_form():
    def forward(x, approximate="none"):
        return torch.ops.aten.gelu.out(x, approximate="tanh", out=torch.empty_like(x))

    def backward(grad, x, approximate="none"):
        into = torch.empty_like(x)
        return torch.ops.aten.gelu_backward.grad_input(grad, x, approximate="tanh", grad_input=into)

    library = torch.library.Library("aten", "IMPL")
    library.impl("gelu", forward, "CPU")
    library.impl("gelu_backward", backward, "CPU")
    definition._nearer.cache_clear()
    try:
        yield
    finally:
        library._destroy()
        definition._nearer.cache_clear()
