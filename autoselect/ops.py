"""The built-in ops. Each is called like torch's.

>>> import torch
>>> from autoselect import ops
>>> ops.softmax(torch.tensor([[0.0, 1.0, -torch.inf]]), dim=-1)
tensor([[0.2689, 0.7311, 0.0000]])
"""

import torch.nn.functional as F

from autoselect.catalogue import built_in, registry, row_ops
from autoselect.runtime.built_in_ops import (
    BinaryOp,
    ByRowOp,
    OpWithDefaults,
    OpWithParameters,
    UnaryOp,
)

__all__ = sorted(registry.BUILT_IN)

abs = UnaryOp(built_in.abs)
ceil = UnaryOp(built_in.ceil)
cos = UnaryOp(built_in.cos)
erf = UnaryOp(built_in.erf)
exp = UnaryOp(built_in.exp)
exp2 = UnaryOp(built_in.exp2)
expm1 = UnaryOp(built_in.expm1)
floor = UnaryOp(built_in.floor)
gelu = UnaryOp(built_in.gelu)
gelu_tanh = UnaryOp(built_in.gelu_tanh)
log = UnaryOp(built_in.log)
log10 = UnaryOp(built_in.log10)
log1p = UnaryOp(built_in.log1p)
log2 = UnaryOp(built_in.log2)
mish = UnaryOp(built_in.mish)
relu = UnaryOp(built_in.relu)
round = UnaryOp(built_in.round)
rsqrt = UnaryOp(built_in.rsqrt)
sigmoid = UnaryOp(built_in.sigmoid)
silu = UnaryOp(built_in.silu)
sin = UnaryOp(built_in.sin)
sqrt = UnaryOp(built_in.sqrt)
tanh = UnaryOp(built_in.tanh)
trunc = UnaryOp(built_in.trunc)
elu = OpWithDefaults(built_in.elu, F.elu)
softplus = OpWithDefaults(built_in.softplus, F.softplus)
div = BinaryOp(built_in.div)
maximum = BinaryOp(built_in.maximum)
minimum = BinaryOp(built_in.minimum)
normalise = ByRowOp(built_in.normalise)
layer_norm = OpWithParameters(row_ops.layer_norm, F.layer_norm)
log_softmax = OpWithParameters(row_ops.log_softmax, F.log_softmax)
rms_norm = OpWithParameters(row_ops.rms_norm, F.rms_norm)
softmax = OpWithParameters(row_ops.softmax, F.softmax)
