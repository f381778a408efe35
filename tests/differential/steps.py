"""Everything that a region can hold, in every spelling, and the things that cut one.

`{a}`, `{b}` and `{c}` are tensors, `{n}` and `{m}` numbers, and `{dtype}` a float dtype.
"""

import math

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import nn

from autoselect import Op, ops

softsign = Op("differential softsign", F.softsign)


@softsign.variant
@triton.jit
def by_division(x):
    return x / (1 + tl.abs(x))


NAMES = {"math": math, "torch": torch, "F": F, "ops": ops, "softsign": softsign} | {
    "traced": Op("differential swish", lambda x, beta=2.0: x * torch.sigmoid(beta * x)),
    "modules": [nn.ReLU(), nn.Tanh(), nn.Sigmoid(), nn.SiLU(), nn.GELU(), nn.GELU("tanh")],
}

_FUNCTIONS = "exp exp2 relu sigmoid tanh abs sqrt rsqrt log log2 neg erf square reciprocal"
_FUNCTIONS += " log1p expm1 sin cos log10 tan atan asin acos sinh cosh asinh acosh atanh erfc"
_OPS = "exp exp2 relu sigmoid tanh abs sqrt rsqrt log log2 silu gelu gelu_tanh erf log1p expm1"
_OPS += " softplus mish elu sin cos log10"
_PAIRS = "add sub mul div multiply divide true_divide maximum minimum max min"

UNARY = [
    *(f"torch.{f}({{a}})" for f in _FUNCTIONS.split()),
    *(f"{{a}}.{f}()" for f in [*_FUNCTIONS.split(), "absolute", "negative"]),
    *(f"ops.{f}({{a}})" for f in _OPS.split()),
    *(f"F.{f}({{a}})" for f in ("relu", "sigmoid", "tanh", "silu", "gelu", "mish")),
    *(f"torch.special.{f}({{a}})" for f in ("expit", "exp2", "erf")),
    *(f"modules[{k}]({{a}})" for k in range(6)),
    *(f"{{a}} ** {exponent}" for exponent in (2, 3, 4, -1, -2, 0.5, -0.5, 2.0)),
    *("abs({a})", "-{a}", "2 ** {a}", "torch.pow({a}, 3.0)", "{a}.pow(2)", "torch.pow(2, {a})"),
    *("F.gelu({a}, approximate='tanh')", "torch.tanh(input={a})", "softsign({a})"),
    *("F.softplus({a})", "F.softplus({a}, 2, 3)", "ops.softplus({a}, beta=0.5)", "F.softsign({a})"),
    *("{a}.abs() ** 1.5", "{a} ** 5", "{a}.pow({n})", "1.5 ** {a}", "({a}.abs() + 0.5) ** {b}"),
    *("traced({a})", "traced({a}, 0.5)", "F.elu({a})", "F.elu({a}, {n})"),
    *("({a}.abs() + 0.5).log()", "({a} * {a} + {n}).sqrt()", "torch.rsqrt({a}.abs() + 1e-3)"),
]
ARITHMETIC = [
    *(f"{x} {sign} {y}" for sign in "+-*/" for x, y in [("{a}", "{b}")] * 3),
    *(f"{x} {sign} {y}" for sign in "+-*/" for x, y in [("{a}", "{n}"), ("{n}", "{a}")]),
    *(f"torch.{f}({{a}}, {{b}})" for f in _PAIRS.split()),
    *(f"{{a}}.{f}({{b}})" for f in _PAIRS.split()),
    *(f"ops.{f}({{a}}, {{b}})" for f in ("div", "maximum", "minimum", "normalise")),
    *("torch.add({a}, {b}, alpha={n})", "{a}.sub({b}, alpha={n})", "{a}.add({m}, alpha={n})"),
    *("torch.mul({a}, other={b})", "torch.div({n}, {a})", "{a} * {b} - {a} * {b}"),
    *("{a} * {b} + {c}", "torch.rsub({a}, {n})", "{a} / {a}.shape[-1]"),
]
KINKS = [
    *("{a}.clamp({n}, {m})", "torch.clamp({a}, min={n})", "{a}.clip(max={n})"),
    *("{a}.clamp_min({n})", "torch.clamp_max({a}, {n})", "{a}.clamp({b}, {c})"),
    *("{a}.clamp(min={b})", "({a} * {n}).clamp(max={n})", "torch.relu({a} * {n} - {n})"),
    *(f"torch.where({{a}} {sign} {{n}}, {{b}}, {{c}})" for sign in ("<", "<=", ">", ">=", "==")),
    *("torch.where({a} != {b}, {a}, {n})", "{a}.where({b}.gt({n}), {c})", "{b} * ({a} > 0)"),
    *("torch.where(torch.le({a}, {b}), {n}, {c})", "torch.where({a} > 0, {a}, {a}.exp() - 1)"),
    *("F.leaky_relu({a})", "F.leaky_relu({a}, {n})", "F.hardswish({a})"),
    *("{a}.masked_fill({b} < 0, {n})", "{a}.masked_fill(~({b} > 0), -math.inf)"),
    *("torch.where({b}.signbit(), {a}, {c})", "{a} * {b}.signbit()"),
]
JUMPS = [
    *(f"{{a}}.{f}()" for f in ("floor", "ceil", "trunc", "fix", "round", "sign", "floor_")),
    *("ops.round({a} * {n})", "ops.floor({a})", "torch.round({a} / {b}) * {b}", "{a} % {n}"),
    *("torch.remainder({a}, {b})", "{a}.fmod({n})", "torch.fmod({a}, {b})", "{a}.atan2({b})"),
    *("torch.arctan2({a} * {n}, {b})", "({a} * {n} > {b}).float()", "F.hardshrink({a})"),
    *("torch.where(({a} * {n} > 1) & ({b} < 0), {a}, {c})", "{a} * (({a} < 0) | ({b} < 0))"),
    *("{a} * torch.logical_xor({a} > 0, ({b} > 0).logical_not())", "{a}.nan_to_num()"),
    *("{a} * ({a} > 0).logical_and({b} > 0).logical_or({c} > 0)", "{a}.nan_to_num({n}, {m})"),
    *("{a} * ({a} > 0).bitwise_and({b} > 0).bitwise_or({c} > 0)", "F.threshold({a}, 0.5, {n})"),
    *("{a} * ({a} > 0).bitwise_xor({b} > 0).bitwise_not()", "{a}.where({a}.isfinite(), {b})"),
    "{a}.masked_fill({a}.isnan() ^ {b}.isinf(), {n})",
]
COMPOSITES = [
    *(f"torch.arc{f}({{a}})" for f in ("sin", "cos", "tan", "sinh", "cosh", "tanh")),
    *(f"F.{f}({{a}})" for f in ("logsigmoid", "selu", "celu", "relu6", "hardsigmoid", "hardtanh")),
    *(f"torch.{f}({{a}}, {{b}})" for f in ("hypot", "logaddexp", "xlogy", "subtract")),
    *("torch.special.ndtr({a})", "{a}.sigmoid().logit()", "{a}.logit(0.125)", "{a}.deg2rad()"),
    *("{a}.lerp({b}, {n})", "torch.lerp({a}, {b}, {c})", "{a}.addcmul({b}, {c}, value={n})"),
    *("torch.addcdiv({a}, {b}, {c})", "F.hardtanh({a}, -0.5, 2.0)", "{a} + torch.ones_like({b})"),
    *("torch.where({a} > 0, {b}, torch.zeros_like({a}))", "{a} * torch.full_like({a}, {n})"),
    *(
        f"F.{loss}({{a}}, {{b}}.expand_as({{a}}), reduction='{reduction}')"
        for loss in ("l1_loss", "mse_loss", "huber_loss", "smooth_l1_loss")
        for reduction in ("none", "mean")
    ),
    "F.binary_cross_entropy_with_logits({a}, {b}.sigmoid().expand_as({a}), reduction='sum')",
    "F.kl_div({a}, {b}.expand_as({a}).softmax(-1), reduction='batchmean')",
]
REDUCED = [
    *("{a}.sum()", "{a}.mean()", "{a}.sum(-1)", "{a}.mean(-1, True)", "{a}.logsumexp(-1)"),
    *("{a}.amin(-1)", "{a}.max(-1).values", "{a}.min(-1, True)[0]", "{a}.std(-1, keepdim=True)"),
    *("{a}.norm(dim=-1)", "{a}.norm(1, -1)", "({a} * {b}).sum(-1)", "({a} * {b}).mean()"),
    "{a}.log_softmax(-1).gather(-1, {b}.expand_as({a}).argmax(-1, True))",
]
IDIOMS = [
    *("1 / (1 + torch.exp(-{a}))", "{a} / (1 + (-{a}).exp())", "{a} * torch.sigmoid({a})"),
    *("1 / torch.sqrt({a})", "{a} * 0.5 * (1 + torch.erf({a} / math.sqrt(2)))"),
    "0.5 * {a} * (1 + torch.tanh(math.sqrt(2 / math.pi) * ({a} + 0.044715 * {a} ** 3)))",
    "0.5 * {a} * (1 + torch.tanh({a} * 0.7978845608 * (1 + 0.044715 * {a} * {a})))",
    *("F.silu({a}) * {b}", "{a} * torch.sigmoid(1.702 * {a})", "30 * torch.tanh({a} / 30)"),
]
ROWS = [
    *("{a} / {a}.sum(-1, keepdim=True)", "{a} - {a}.mean(dim=-1, keepdim=True)"),
    *("{b} / {a}.abs().sum(-1)[..., None]", "{a} * torch.mean({b}, [-1]).unsqueeze(-1)"),
    *("{a} / {a}.norm(dim=-1, keepdim=True)", "F.normalize({a}, dim=-1)", "F.normalize({a})"),
    *("{a} / torch.linalg.vector_norm({a}, 2, -1, True)", "F.normalize({a}, dim=-1, eps=0.1)"),
    *("F.rms_norm({a}, {a}.shape[-1:], eps=1e-6)", "F.rms_norm({a}, {a}.shape[-1:])"),
    *("F.rms_norm({a}, {a}.shape[-1:], {b}, 1e-5)", "{a} / {a}.sum({a}.dim() - 1, True)"),
    "{b} * ({a}.float() * torch.rsqrt({a}.float().pow(2).mean(-1, True) + 1e-6)).to({a}.dtype)",
    *("{a}.softmax(-1)", "F.softmax({a}, dim=-1, dtype={dtype})", "ops.softmax({a}, 0)"),
    *("torch.log_softmax({a}, {a}.dim() - 1)", "({a} * {n} + {b}).softmax(dim=-1)"),
    *("F.layer_norm({a}, {a}.shape[-1:])", "F.layer_norm({a}, {a}.shape[-1:], {b}, {c}, 0.1)"),
    *("ops.layer_norm({a} + {b}, {a}.shape[-1:], eps=1e-3)", "{a} - {a}.amax(-1, keepdim=True)"),
    *("{a} * {b}.var(-1, keepdim=True)", "{a} * {a}.var(-1, False, True)"),
]
CASTS = [
    *("{a}.float()", "{a}.half()", "{a}.bfloat16()", "{a}.to({dtype})", "{a}.type_as({b})"),
    *("{a}.to(dtype={dtype})", "{a}.to({b})", "{a}.type({dtype})", "{a}.to({dtype}, copy=True)"),
]
VIEWS = [
    *("{a}", "{a}.view({a}.shape)", "{a}.view(-1).view({a}.shape)", "{a}[0]", "{a}[..., :1]"),
    *("{a}[:1]", "{a}.transpose(0, -1)", "{a}.mT.contiguous().mT", "{a}[..., ::2]", "{a}[None]"),
    *("{a}.expand_as({b})", "{a}.contiguous()", "{a}.detach()", "{a}.chunk(2, -1)[-1]"),
    *("{a}.flatten()[0]", "{a}.reshape({a}.shape)", "{a}.unsqueeze(-1)", "{a}.unsqueeze(-2)"),
    *("{a}.squeeze()", "{a}.squeeze(-1)", "{a}.clone()", "F.dropout({a}, 0.5, False)"),
]
WRITES = [
    *(f"{{a}}.{f}_()" for f in _FUNCTIONS.split()),
    *(f"{{a}}.{f}_({x})" for f in ("add", "sub", "mul", "div") for x in ("{b}", "{n}")),
    *(f"{{a}} {sign}= {x}" for sign in "+-*/" for x in ("{b}", "{n}")),
    *("F.relu({a}, inplace=True)", "F.silu({a}, True)", "torch.relu_({a})", "{a} **= 2"),
    *("{a}.clamp_({n}, {m})", "{a}.clamp_min_({n})", "{a}.add_({b}).relu_()", "{a}.pow_(3)"),
    *("{a}.mul_({b}).tanh_()", "{a}.add_({b}.sigmoid(), alpha={n})"),
    *(
        "F.leaky_relu({a}, 0.2, True)",
        "F.hardswish({a}, inplace=True)",
        "F.mish({a}, True)",
        "F.elu({a}, 0.5, True)",
    ),
    *("{a}.masked_fill_({b} > 0, {n})", "{a}.copy_({a} * {n} + {b})", "{a}.lerp_({b}, {n})"),
    *("{a}.mul_({n}).addcmul_({b}, {b}, value={m})", "{a}.add_({b}.mul_({n}).add_({c}))"),
]
UNFUSED = [
    *("{a}.cumsum(-1)", "{a}.flip(-1)", "{a}.lgamma()", "{a}.sum(0, keepdim=True)", "{a}.double()"),
    *("{a}.amax(-1, keepdim=True)", "{a}.copy_({b})", "{a}[..., 0] = {n}", "{a}.fill_({n})"),
    *(
        "torch.exp({b}.expand_as({a}), out={a})",
        "{a} * ({b} > 0).long()",
    ),
]

# Each kind of step, and how often it is drawn.
KINDS = [
    *((UNARY, 9), (ARITHMETIC, 8), (KINKS, 3), (IDIOMS, 2), (ROWS, 4)),
    *((JUMPS, 3), (COMPOSITES, 4), (REDUCED, 3)),
    *((CASTS, 2), (VIEWS, 4), (WRITES, 6), (UNFUSED, 1)),
]
NUMBERS = ["0", "1", "2", "(-1)", "0.5", "0.1", "(-0.3)", "3.0", "1e-3", "100.0", "s", "s"]
DTYPES = ["torch.float32", "torch.float16", "torch.bfloat16"]
