"""Calls that a region reads, as text over its own value `t` and an operand `y`."""

import math

import torch
import torch.nn.functional as F

from autoselect.backends.layout import analyse
from autoselect.backends.protocol import default_settings
from autoselect.catalogue.definition import Definition
from autoselect.catalogue.variant import Variant
from autoselect.formula.terms import Term
from autoselect.region import lowering
from autoselect.region.call import Call
from autoselect.region.op_subject import OpSubject
from autoselect.region.readers import elementary
from autoselect.selection.recipe import Pick
from tests.candidates import build

# With the number of arguments.
ELEMENTARY = {
    **dict.fromkeys(["tan", "atan", "asin", "acos", "sinh", "cosh", "asinh", "acosh", "atanh"], 1),
    **{"erfc": 1, "sign": 1, "atan2": 2, "hypot": 2, "remainder": 2},
}

#: Several to a line, since each line costs a trace and a compilation.
STEPS = {
    "comparisons": "torch.where((t > y) & ~(t > 1) | (y == 0), t, y) * (t != y) + (t <= 0).float()",
    "special values": "t.nan_to_num(0.5) * t.isfinite() + y.where(t.isnan() ^ y.isinf(), 1)",
    "roundings": "t.floor() + (t * y).ceil() * t.sign() + (t + y).round() + t.trunc() + t",
    "remainders": "t % 0.3 + torch.remainder(t, y.abs() + 1) + t.fmod(-1.25)",
    "quantised": "(t / (t.abs().amax(-1, True) / 7)).round().clamp(-7, 7) * y + t",
    "circular": "t.tan().atan() + torch.atan2(t, y) + t.sin() * y.cos()",
    "inverses": "(t.tanh() * 0.9).asin() + (y.tanh() * 0.9).acos() + (t.tanh() * 0.9).atanh()",
    "hyperbolic": "t.sinh() + t.cosh() * y.asinh() + (t * t + 1.5).acosh()",
    "logarithms": "(t * t + 1).log10() + torch.logaddexp(t, y) + torch.xlogy(y, t * t + 1)",
    "normal": "t.erfc() + torch.special.ndtr(y) + (t.sigmoid() * 0.9).logit() + t.logit(0.125)",
    "mixtures": "t.hypot(y + 9) + t.lerp(y, 0.3) + y.lerp(t, t) + t.addcmul(y, t, value=2)",
    "bounded": "F.hardtanh(t, -0.5, 1.5) + F.relu6(t * 4) + F.hardsigmoid(t * 2) * y",
    "gates": "F.logsigmoid(t) + F.softsign(t) + F.selu(t) + F.celu(t, 2).addcdiv(y, t * t + 1)",
    "decomposed": "F.threshold(t, 0.5, 2) + F.hardshrink(t) + torch.logaddexp2(t, y) + t.deg2rad()",
    "distances": "F.smooth_l1_loss(t, y, reduction='none') + F.huber_loss(t, y, 'none', 0.5)",
    "idle": "F.dropout(t.contiguous(), 0.1, False).clone()[:, None].exp()[:, 0] * t.detach() + y",
    "filled": "torch.where(t > 0, torch.ones_like(t), y) + torch.full_like(t, 0.1) * t",
    "extrema": "t - t.max(-1, keepdim=True).values + (t + y).min(-1, True)[0] - t.amin(-1, True)",
    "spread": "t / t.std(-1, keepdim=True) - (t * y).logsumexp(-1)[..., None]",
    "rows": "(t * y).sum(-1).tanh() + t.mean(-1) * y[:, 0] + t.norm(dim=-1) + t.var(-1)",
    "sum": "(t.softmax(-1) * y).sum()",
    "mean": "(t * t - y).mean((0, 1), keepdim=True)",
    "squared error": "F.mse_loss(t, y)",
    "absolute error": "F.l1_loss(t, y, reduction='sum')",
    "with logits": "F.binary_cross_entropy_with_logits(t, y.sigmoid())",
    "weighted": "F.binary_cross_entropy_with_logits(t, y, y * 2, pos_weight=y.abs())",
    "divergence": "F.kl_div(t.log_softmax(-1), y.softmax(-1), reduction='sum')",
}


def function_of(step):
    names = {"torch": torch, "F": F, "math": math}
    exec(f"def function(x, y):\n    t = x * 0.5\n    return {step}", names)
    return names["function"]


def with_ties(*shape, seed=0, dtype=torch.float32):
    """Half of them are multiples of a quarter, so that they meet each other and every kink."""
    x = torch.randn(shape, generator=torch.Generator().manual_seed(seed)) * 2
    x[..., ::2] = (x[..., ::2] * 4).round() / 4
    return x.to(dtype)


def chosen_token(logits, tokens):
    return (logits / 0.7).log_softmax(-1).gather(-1, tokens[..., None])


def likelihood(x, mean, width, weight):
    """`x` has one value for each row, and the others one for each column, or one in all."""
    return (weight - ((x - mean) * width) ** 2).logsumexp(-1)


def _trained(*shapes):
    return [(with_ties(*shape, seed=k) / 2).requires_grad_() for k, shape in enumerate(shapes)]


ON_A_DEVICE = {
    "likelihood": (likelihood, lambda: _trained((70, 1), (40,), (40,), (1,))),
    "chosen token": (
        lambda logits, tokens: (logits / 0.7).log_softmax(-1).gather(-1, tokens),
        lambda: [*_trained((9, 300)), torch.arange(9)[:, None] * 33],
    ),
    "loss": (function_of("F.huber_loss(t.round() + t, y)"), lambda: _trained((9, 77), (9, 77))),
    "extrema": (function_of(STEPS["extrema"]), lambda: _trained((9, 77), (9, 77))),
}


def elementary_subject(name, backend, tolerance="default", sines="builtin"):
    """An elementary function as if it were an op's variant, and that variant built."""

    def at_site(site, args):
        return site.value.formula(Pick(sines.format(site.value.name)), args)

    def formula(operands):
        step = getattr(elementary, name)(*(Term(x, "float32") for x in operands)).node
        return lowering.lower(step, at_site, None)

    count, function = ELEMENTARY[name], getattr(torch, name)
    op = Definition(name, function, function, constants=(None,) * count)
    op.add(Variant("written", formula, tuple("xy"[:count])))
    operands = list(torch.empty(count, 4096, device=backend.device))
    subject = OpSubject(op, Call(backend, operands, analyse(operands), tolerance))
    return subject, *build(subject, ["written"])


def gated(name, backend, tolerance):
    subject, built = elementary_subject(name, backend, tolerance)
    return subject.gate(built, default_settings(subject.launch_space))
