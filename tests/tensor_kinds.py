"""Tensors whose memory is not simply their values, and what a call on one comes to."""

import torch
from torch.testing import assert_close


class Subclass(torch.Tensor):
    pass


def _left_over_from_grad(x):
    escaped = []
    torch.func.grad(lambda v: escaped.append(v) or v.sum())(x)
    return escaped[0]


# Each is made from a float32 matrix, and has as many elements.
KINDS = {
    "nested": lambda x: torch.nested.nested_tensor([x[:1], x[1:]]),
    "nested parameter": lambda x: torch.nn.Parameter(KINDS["nested"](x), requires_grad=False),
    "jagged": lambda x: torch.nested.nested_tensor([x[:1], x[1:]], layout=torch.jagged),
    "coo": torch.Tensor.to_sparse,
    "csr": torch.Tensor.to_sparse_csr,
    "mkldnn": torch.Tensor.to_mkldnn,
    "meta": lambda x: x.to("meta"),
    "quantised": lambda x: torch.quantize_per_tensor(x, 0.1, 0, torch.qint8),
    "subclass": lambda x: x.as_subclass(Subclass),
    "negated": torch._neg_view,
    "conjugate": lambda x: torch.complex(x, x).conj(),
    "zero": lambda x: torch._efficientzerotensor(x.shape),
    "functorch wrapper": _left_over_from_grad,
}
IGNORED_WARNINGS = "ignore:.*(nested tensors|Sparse|quantize)"


def outcome(function, *args, **kwargs):
    try:
        return function(*args, **kwargs)
    except Exception as error:
        return type(error), str(error)


def _values(x):
    if x.is_nested:
        return x.unbind()
    return x.dequantize() if x.is_quantized else x.to_dense()


def assert_same_outcome(ours, theirs):
    assert type(ours) is type(theirs), (ours, theirs)
    if isinstance(theirs, tuple):
        assert ours == theirs, (ours, theirs)
    else:
        assert ours.layout == theirs.layout
        assert_close(_values(ours), _values(theirs), equal_nan=True)
