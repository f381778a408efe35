"""The calls that are a few steps in their own dtype, each rounded as eager rounds it."""

import functools
import math
import operator
from typing import Any

import torch

from autoselect.catalogue.registry import op_computing
from autoselect.core.dtypes import FLOATS
from autoselect.formula import primitives, tree
from autoselect.formula.terms import BOTH_BOUNDS, PART_OF_SUM, Term
from autoselect.region import graph
from autoselect.region.readers import elementary
from autoselect.region.readers.call import Call, Reader, Value, require, rounded


def _scaled(call: Call, term: Value, alpha: Value) -> Value:
    """`alpha` belongs to the addition, so the product is not rounded."""
    if alpha == 1:
        return term
    factors = [call.result.marked(factor, "add", 1) for factor in (alpha, term)]
    wide = [Term(node, "float32") for node in factors]
    return call.result.widened().step("mul", *wide, value=PART_OF_SUM)


def _divide(call: Call, input: Value, other: Value, rounding_mode: None = None) -> Term:
    require(rounding_mode is None)
    dividend: Any = graph.subject_of(call.node)
    divisor: Any = call.node.kwargs["other"] if "other" in call.node.kwargs else call.node.args[1]
    if not graph.is_float_tensor(divisor):
        return call.result.step("div", input, other)
    by_row = graph.shape(divisor)[-1:] == ("1",) != graph.shape(call.node)[-1:]
    op = op_computing("div", by_row)
    if call.node.target is operator.truediv and graph.is_number(dividend) and input != 1:
        return call.result.site(op, 1, other) * input  # As Tensor.__rtruediv__ computes it.
    return call.result.site(op, input, other)


def _power(call: Call, input: Value, exponent: Value) -> Term:
    if isinstance(exponent, Term) and input == 2:
        return exponent.site(op_computing("exp2"))
    if exponent == 1:
        return call.result.step("cast", input)
    if exponent not in (0.5, -0.5, 2, 3, 4, -1, -2):
        return call.result.step("pow", input, exponent)
    assert isinstance(input, Term) and not isinstance(exponent, Term)
    if exponent in (0.5, -0.5):
        return input.site(op_computing("sqrt" if exponent > 0 else "rsqrt"))
    product = functools.reduce(Term.__mul__, [input.widened()] * abs(int(exponent)))
    if exponent < 0:
        return input.site(op_computing("div"), 1, product)
    return Term(tree.node("mul", input.dtype, product.node.args), input.dtype)


def _leaky_relu(call: Call, input: Term, negative_slope: Value = 0.01) -> Term:
    return (input > 0).where(input, input.widened() * negative_slope)


@functools.cache
def _hardswish_is_flat_at_its_ends() -> bool:
    """torch releases differ on which side's slope holds at exactly -3 and 3."""
    one = torch.ones(1, dtype=torch.float32, device="cpu")
    return bool(torch.ops.aten.hardswish_backward(one, -3 * one) == 0)


def _hardswish(call: Call, input: Term) -> Term:
    below, above = ("le", "ge") if _hardswish_is_flat_at_its_ends() else ("lt", "gt")
    x = input.widened()
    is_below, is_above = x.compare(below, -3), x.compare(above, 3)
    # Outside its range the parabola gets 0, or its gradient would be 0 times inf.
    inside = is_below.where(0, is_above.where(0, x))
    curved = is_below.where(x * 0, inside * (inside + 3) / 6)
    return input.step("where", is_above, x, curved)


def clamp(call: Call, input: Term, min: Value | None = None, max: Value | None = None) -> Term:
    result = input if min is None else input.step("maximum_nan", input, min)
    if max is None:
        return result
    return result.step("minimum_nan", result, max, value=None if min is None else BOTH_BOUNDS)


def _compare(op: str) -> Reader:
    def read(call: Call, input: Term, other: Value) -> Term:
        require(isinstance(input, Term))
        require(all(map(graph.is_float_tensor, call.node.all_input_nodes)))
        if isinstance(other, Term):
            require(other.node.dtype == input.node.dtype)
            return input.compare(op, other)
        return input.compare(op, rounded(other, input.node.dtype))  # As torch does.

    return read


def _logic(op: str) -> Reader:
    def read(call: Call, *masks: Term) -> Term:
        require(len(masks) == primitives.PRIMITIVES[op].arity)
        require(all(mask.node.dtype == "bool" for mask in masks))
        return call.result.step(op, *masks)

    return read


def _where(call: Call, condition: Term, input: Value, other: Value) -> Term:
    require(isinstance(condition, Term) and condition.node.dtype == "bool")
    return call.result.step("where", condition, input, other)


def _remainder(call: Call, input: Value, other: Value) -> Term:
    a, b = (Term(call.result.marked(x, "fmod", k), "float32") for k, x in enumerate([input, other]))
    return call.rounding(elementary.remainder(a, b))


def _nan_to_num(
    call: Call,
    input: Term,
    nan: Value | None = None,
    posinf: Value | None = None,
    neginf: Value | None = None,
) -> Term:
    largest = FLOATS[input.dtype].largest
    x = (input < math.inf).where(input, largest if posinf is None else posinf)
    x = (input > -math.inf).where(x, -largest if neginf is None else neginf)
    return input.compare("ne", input).where(0.0 if nan is None else nan, x)


def _filled(call: Call, input: Term, fill_value: float, **more: Any) -> Term:
    require(type(fill_value) in (int, float) and not more.get("requires_grad"))
    own = call.result.dtype
    return Term(tree.node("const", own, value=rounded(fill_value, own)), own)


def _clone(call: Call, input: Term, memory_format: object = None) -> Term:
    require(graph.has_strides_of(call.node, graph.subject_of(call.node)))
    return input.apply("cast")


def _named(reader: Reader, names: str) -> dict[str, Reader]:
    return dict.fromkeys(names.split(), reader)


#: Those that give a bool.
MASKS: dict[str, Reader] = {
    **{op: _compare(op) for op in primitives.COMPARISONS},
    **{
        prefix + op: _logic(op)
        for op in primitives.LOGIC
        for prefix in ("", "logical_", "bitwise_")
    },
    "invert": _logic("not"),
    "isnan": lambda call, input: input.compare("ne", input),
    "isinf": lambda call, input: abs(input).compare("eq", math.inf),
    "isfinite": lambda call, input: abs(input) < math.inf,
}

READERS: dict[str, Reader] = {
    **_named(_divide, "div truediv divide true_divide"),
    **_named(lambda c, input, other: c.result.step("mul", input, other), "mul multiply"),
    **_named(lambda call, input: -input, "neg negative"),
    **_named(clamp, "clamp clip clamp_min"),
    **_named(_remainder, "remainder mod"),
    "fmod": lambda call, input, other: call.result.step("fmod", input, other),
    "add": lambda c, input, other, *, alpha=1: c.result.step(
        "add", input, _scaled(c, other, alpha)
    ),
    "sub": lambda c, input, other, *, alpha=1: c.result.step(
        "sub", input, _scaled(c, other, alpha)
    ),
    "rsub": lambda call, input, other: call.result.step("sub", other, input),
    "clamp_max": lambda call, input, max: clamp(call, input, max=max),
    "square": lambda call, input: input * input,
    "reciprocal": lambda call, input: input.site(op_computing("div"), 1, input),
    "pow": _power,
    "where": _where,
    "masked_fill": lambda call, input, mask, value: _where(call, mask, value, input),
    "leaky_relu": _leaky_relu,
    "hardswish": _hardswish,
    "nan_to_num": _nan_to_num,
    "clone": _clone,
    "copy": lambda call, input, src: src.apply("cast"),
    "full_like": _filled,
    "zeros_like": functools.partial(_filled, fill_value=0),
    "ones_like": functools.partial(_filled, fill_value=1),
}
