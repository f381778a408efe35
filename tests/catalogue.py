"""The catalogue as the tests know it, with references that share nothing with the product's."""

import math

import numpy as np
import torch
import torch.nn.functional as F

from autoselect import ops
from autoselect.backends.layout import analyse
from autoselect.region.call import Call
from autoselect.region.op_subject import OpSubject

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
_erfc = np.vectorize(math.erfc, otypes=[float])


def _sigmoid(x):
    return 1 / (1 + np.exp(-x))


# name: (torch's own, the true value in numpy float64)
CATALOGUE = {
    "exp": (torch.exp, np.exp),
    "exp2": (torch.exp2, np.exp2),
    "relu": (torch.relu, lambda x: np.maximum(x, 0)),
    "sigmoid": (torch.sigmoid, _sigmoid),
    "tanh": (torch.tanh, np.tanh),
    "abs": (torch.abs, np.abs),
    "silu": (F.silu, lambda x: x * _sigmoid(x)),
    "gelu": (F.gelu, lambda x: x * _erfc(-x / math.sqrt(2)) / 2),
    "gelu_tanh": (
        lambda x: F.gelu(x, approximate="tanh"),
        lambda x: x * _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)),
    ),
    "sqrt": (torch.sqrt, np.sqrt),
    "rsqrt": (torch.rsqrt, lambda x: 1 / np.sqrt(x)),
    "log": (torch.log, np.log),
    "log2": (torch.log2, np.log2),
    "log10": (torch.log10, np.log10),
    "sin": (torch.sin, np.sin),
    "cos": (torch.cos, np.cos),
    "floor": (torch.floor, np.floor),
    "ceil": (torch.ceil, np.ceil),
    "trunc": (torch.trunc, np.trunc),
    "round": (torch.round, np.rint),
    "erf": (torch.erf, np.vectorize(math.erf, otypes=[float])),
    "log1p": (torch.log1p, np.log1p),
    "expm1": (torch.expm1, np.expm1),
    "softplus": (F.softplus, lambda x: np.where(x > 20, x, np.logaddexp(x, 0))),
    "elu": (F.elu, lambda x: np.where(x > 0, x, np.expm1(x))),
    "mish": (F.mish, lambda x: x * np.tanh(np.logaddexp(x, 0))),
    "div": (torch.div, np.divide),
    "minimum": (torch.minimum, np.minimum),
    "maximum": (torch.maximum, np.maximum),
    "normalise": (lambda acc, total: acc / total[..., None], lambda a, t: a / t[..., None]),
}


def _shifted(x):
    return x - x.max(-1, keepdims=True)


def _over_rms(x, eps):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps)


# name: (the call, of torch.nn.functional or of ops; the true value in numpy float64)
ROW_OPS = {
    "softmax": (
        lambda library, x: library.softmax(x, -1),
        lambda x: np.exp(_shifted(x)) / np.exp(_shifted(x)).sum(-1, keepdims=True),
    ),
    "log_softmax": (
        lambda library, x: library.log_softmax(x, -1),
        lambda x: _shifted(x) - np.log(np.exp(_shifted(x)).sum(-1, keepdims=True)),
    ),
    "layer_norm": (
        lambda library, x, weight, bias: library.layer_norm(x, x.shape[-1:], weight, bias),
        lambda x, weight, bias: _over_rms(x - x.mean(-1, keepdims=True), 1e-5) * weight + bias,
    ),
    "rms_norm": (
        lambda library, x, weight: library.rms_norm(x, x.shape[-1:], weight, 1e-6),
        lambda x, weight: _over_rms(x, 1e-6) * weight,
    ),
}


def row_operands(name, shape, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    shapes = [shape, *[shape[-1:]] * {"layer_norm": 2, "rms_norm": 1}.get(name, 0)]
    return [torch.randn(size, generator=generator).to(dtype) for size in shapes]


def operands_for(name, shape, dtype=torch.float32, device="cpu"):
    """In 0.5 to 2.5, where every op and every variant is well behaved."""
    generator = torch.Generator().manual_seed(0)
    shapes = {"normalise": [shape, shape[:-1]]} | {
        n: [shape] * 2 for n in ("div", "minimum", "maximum")
    }
    return [
        (torch.rand(size, generator=generator) * 2 + 0.5).to(device, dtype)
        for size in shapes.get(name, [shape])
    ]


def subject_for(name, backend, operands):
    if name == "normalise":
        operands = [operands[0], operands[1][..., None]]
    op = getattr(ops, name)._definition.usual
    return OpSubject(op, Call(backend, operands, analyse(operands, op.reduces), "default"))


def outcome(decision, name):
    return next(candidate for candidate in decision.candidates if candidate.name == name)
