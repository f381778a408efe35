"""The calls that torch computes as one step, in float32. Each is a line of a table.

A line takes the call's own arguments, under torch's names. Where differentiating its steps would
not give torch's gradient, as at a kink or an infinity, it uses a `composite` that has its own.
"""

import inspect
import math
from collections.abc import Callable
from typing import Any

from torch import fx

from autoselect.catalogue import built_in
from autoselect.formula import tree
from autoselect.formula.terms import Composite, Term, composite
from autoselect.region import graph
from autoselect.region.readers import elementary, reductions
from autoselect.region.readers.call import Call, Value, require

_SELU_SCALE, _SELU_ALPHA = 1.0507009873554805, 1.6732632423543772


def _number(parameter: Value) -> float:
    """torch checks such a parameter, so it may not change behind our back."""
    require(not isinstance(parameter, Term))
    return float(parameter)  # type: ignore[arg-type]


def _softplus(x: Term) -> Term:
    """Past its threshold it is off by e^-20, which float32 cannot see."""
    return x.site(built_in.softplus.usual)


def _elu(x: Term, alpha: float) -> Term:
    return x.site(built_in.elu.with_constants((None, alpha)))


@composite(lambda g, y, x, low, high: [((x > low) & (x < high)).where(g, 0), None, None])
def _between(x: Term, low: Term, high: Term) -> Term:
    """Unlike a clamp, it is flat at its bounds."""
    return (x <= low).where(low, (x >= high).where(high, x))


@composite(lambda g, y, x: [((x >= 0) & (x <= 1)).where(g / (x * (1 - x)), math.nan)])
def _logit(x: Term) -> Term:
    return (x / (1 - x)).apply("log")


def _xlogy_derivative(g: Term, result: Term, x: Term, y: Term) -> list[Term]:
    return [(x.compare("eq", 0) & (y <= 0)).where(0, _xlogy(g, y)), g * x / y]


@composite(_xlogy_derivative)
def _xlogy(x: Term, y: Term) -> Term:
    return (x.compare("eq", 0) & y.compare("eq", y)).where(0, x * y.apply("log"))


@composite(lambda g, y, start, end, weight: [g * (1 - weight), g * weight, g * (end - start)])
def _lerp(start: Term, end: Term, weight: Term) -> Term:
    """From the nearer end, so that it is exact at both."""
    is_early = abs(weight) < 0.5
    return is_early.where(start, end) + is_early.where(weight, weight - 1) * (end - start)


@composite(lambda g, y, gap, delta: [g * gap.clamp(-delta, delta), None])
def _huber(gap: Term, delta: Term) -> Term:
    return (abs(gap) < delta).where(0.5 * gap * gap, delta * (abs(gap) - 0.5 * delta))


def _cross_entropy_derivative(
    g: Term, y: Term, x: Term, target: Term, positive: Term
) -> list[Term | None]:
    weight, p = positive * target + 1 - target, x.site(built_in.sigmoid)
    of_target = (positive - 1) * _softplus(-x) - x
    return [g * (weight * p - positive * target), g * of_target, None]


@composite(lambda g, y, x, target: [g * (x.site(built_in.sigmoid) - target), -g * x])
def _cross_entropy(x: Term, target: Term) -> Term:
    return (1 - target) * x + _softplus(-x)


@composite(_cross_entropy_derivative)
def _weighted_cross_entropy(x: Term, target: Term, positive: Term) -> Term:
    """Its products cancel for a very negative x, and only if each is rounded as torch's is."""
    weighted = (((positive - 1) * target).apply("fence") + 1) * _softplus(-x)
    return ((1 - target) * x).apply("fence") + weighted.apply("fence")


def _with_logits(
    input: Term, target: Term, weight: Term | None = None, pos_weight: Term | None = None
) -> Term:
    if pos_weight is None:
        loss = _cross_entropy(input, target)
    else:
        loss = _weighted_cross_entropy(input, target, pos_weight)
    return loss if weight is None else loss * weight


def _addcmul(input: Term, tensor1: Term, tensor2: Term, *, value: Value = 1) -> Term:
    return input + value * tensor1 * tensor2


def _addcdiv(input: Term, tensor1: Term, tensor2: Term, *, value: Value = 1) -> Term:
    return input + value * tensor1 / tensor2


def _unary(function: Callable[[Term], Term]) -> Callable[..., Term]:
    return lambda input: function(input)


def _binary(function: Callable[[Value, Value], Term]) -> Callable[..., Term]:
    return lambda input, other: function(input, other)


_INVERSES = ("sin", "cos", "tan", "sinh", "cosh", "tanh")
_ELEMENTARY = {
    **{n: _unary(getattr(elementary, n)) for n in ("sign", "tan", "sinh", "cosh", "erfc")},
    **{p + n: _unary(getattr(elementary, f"a{n}")) for n in _INVERSES for p in ("a", "arc")},
    **{n: _binary(getattr(elementary, n)) for n in ("atan2", "hypot", "logaddexp")},
}
FUNCTIONS: dict[str, Any] = {
    "arctan2": _binary(elementary.atan2),
    "xlogy": _binary(_xlogy),
    "ndtr": lambda input: elementary.erfc(input * -math.sqrt(0.5)) * 0.5,
    "logit": lambda input, eps=None: _logit(input if eps is None else input.clamp(eps, 1 - eps)),
    "lerp": lambda input, end, weight: _lerp(input, end, weight),
    "addcmul": _addcmul,
    "addcdiv": _addcdiv,
    "log_sigmoid": lambda input: -_softplus(-input),
    "softsign": lambda input: input / (abs(input) + 1),
    "selu": lambda input: _SELU_SCALE * _elu(input, _SELU_ALPHA),
    "celu": lambda input, alpha=1: _number(alpha) * _elu(input / alpha, 1),
    "relu6": lambda input: _between(input, 0, 6),
    "hardsigmoid": lambda input: (_between(input, -3, 3) + 3) / 6,
    "hardtanh": lambda input, min_val=-1, max_val=1: _between(
        input, _number(min_val), _number(max_val)
    ),
}
FUNCTIONS |= _ELEMENTARY
#: Each gives the terms, before the `reduction`.
LOSSES: dict[str, Any] = {
    "l1_loss": lambda input, target: abs(input - target),
    "mse_loss": lambda input, target: (input - target) * (input - target),
    "huber_loss": lambda input, target, delta=1: _huber(input - target, _number(delta)),
    "smooth_l1_loss": lambda input, target, beta=1: (
        _huber(input - target, beta) / beta if _number(beta) else abs(input - target)
    ),
    "binary_cross_entropy_with_logits": _with_logits,
    "kl_div": lambda input, target, log_target=False: (
        target.site(built_in.exp) * (target - input)
        if log_target
        else _xlogy(target, target) - target * input
    ),
}


def _as_one_step(call: Call, line: Callable[..., Term], args: Any, keywords: Any) -> Term:
    given = inspect.signature(line).bind(*args, **keywords).arguments
    operands = {name: x for name, x in given.items() if isinstance(x, Term)}
    fixed = {name: x for name, x in given.items() if name not in operands}
    own = {name: Term(tree.argument(k, "float32"), "float32") for k, name in enumerate(operands)}
    parameters = tuple(f"{name}={x!r}" for name, x in fixed.items())
    record = Composite(graph.name(call.node), line(**own, **fixed).node, parameters)
    return call.result.widened().step("composite", *operands.values(), value=record)


def loss_arguments(node: fx.Node, args: Any, keywords: Any) -> dict[str, Any]:
    """By name, without those that are None."""
    function: Any = node.target
    require(inspect.isfunction(function))  # torch's own overloads count reductions by number.
    given = inspect.signature(function).bind(*args, **keywords).arguments
    return {name: x for name, x in given.items() if x is not None}


def read(call: Call, *args: Any, **keywords: Any) -> Term:
    name = graph.name(call.node)
    if name == "logit" and any(x is not None for x in (*args[1:], keywords.get("eps"))):
        require(call.result.dtype == "float32")  # Some devices round 1 - eps to 16 bits.
    if name in FUNCTIONS:
        return call.rounding(_as_one_step(call, FUNCTIONS[name], args, keywords))
    given = loss_arguments(call.node, args, keywords)
    reduction = given.pop("reduction", "mean")
    # torch warns of a target that is broadcast, and refuses a weight that is the larger.
    tensors = filter(graph.is_plain_tensor, call.node.all_input_nodes)
    target = loss_arguments(call.node, call.node.args, call.node.kwargs)["target"]
    require(graph.shape(target) == call.input_shape and reduction in ("none", "sum", "mean"))
    require(all(graph.broadcasts_to(graph.shape(x), call.input_shape) for x in tensors))
    terms = call.rounding(_as_one_step(call, LOSSES[name], (), given))
    return terms if reduction == "none" else reductions.total(terms, reduction)
