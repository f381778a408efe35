"""What each torch call means, as the steps of a region."""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import fx

from autoselect.catalogue import tracing
from autoselect.catalogue.definition import Definition
from autoselect.catalogue.parameters import is_number, merged
from autoselect.catalogue.recording import depends_on_dtype
from autoselect.catalogue.registry import op_computing, ops_with_alias
from autoselect.core.dtypes import dtype_name
from autoselect.formula import primitives, tree
from autoselect.formula.terms import BOTH_BOUNDS, PART_OF_SUM, Term, node_of
from autoselect.region import graph, users_aliases

Value = Term | float


class NotFusable(Exception):
    pass


def _require(condition: object) -> None:
    if not condition:
        raise NotFusable


@dataclass(frozen=True)
class Call:
    """One graph node being read. `result` builds terms of its dtype."""

    node: fx.Node
    result: Term

    @property
    def input_shape(self) -> tuple[str, ...]:
        return graph.shape(graph.subject_of(self.node))

    def require_last(self, dim: Any) -> None:
        dims = list(dim) if isinstance(dim, tuple | list) else [dim]
        _require(self.input_shape and dims in ([-1], [len(self.input_shape) - 1]))


def _scaled(call: Call, term: Value, alpha: Value) -> Value:
    """`alpha` belongs to the addition, so the product is not rounded."""
    if alpha == 1:
        return term
    factors = [call.result.marked(factor, "add", 1) for factor in (alpha, term)]
    wide = [Term(node, "float32") for node in factors]
    return call.result.widened().step("mul", *wide, value=PART_OF_SUM)


def _divide(call: Call, input: Value, other: Value, rounding_mode: None = None) -> Term:
    _require(rounding_mode is None)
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


def _clamp(call: Call, input: Term, min: Value | None = None, max: Value | None = None) -> Term:
    result = input if min is None else input.step("maximum_nan", input, min)
    if max is None:
        return result
    return result.step("minimum_nan", result, max, value=None if min is None else BOTH_BOUNDS)


def _compare(op: str) -> Callable[..., Term]:
    def read(call: Call, input: Term, other: Value) -> Term:
        _require(
            isinstance(input, Term) and all(map(graph.is_float_tensor, call.node.all_input_nodes))
        )
        if isinstance(other, Term):
            _require(other.node.dtype == input.node.dtype)
        else:  # torch rounds the constant to the tensor's dtype.
            exact = torch.tensor(other, dtype=torch.float64, device="cpu")
            other = exact.to(getattr(torch, input.node.dtype)).item()
        return input.compare(op, other)

    return read


def _reduction(op: str) -> Callable[..., Term]:
    def read(call: Call, input: Term, dim: Any, keepdim: bool = False) -> Term:
        call.require_last(dim)
        _require(keepdim or all(map(restores_last_dimension, call.node.users)))
        return input.apply(op)

    return read


def restores_last_dimension(node: fx.Node) -> bool:
    """`total[..., None]` or `total.unsqueeze(-1)`, after a sum without keepdim."""
    if graph.name(node) not in ("getitem", "unsqueeze") or graph.writes_in_place(node):
        return False
    source, index = graph.subject_of(node), [*node.args, None, None][1]
    parts = index if isinstance(index, tuple) else (index,)
    keeps_all = graph.name(node) == "unsqueeze" or all(p in (None, ..., slice(None)) for p in parts)
    return (
        isinstance(source, fx.Node)
        and graph.name(source) in ("sum", "mean", "amax")
        and graph.is_float_tensor(node)
        and keeps_all
        and len(graph.shape(source)) < len(graph.shape(graph.subject_of(source)))
        and graph.shape(node) == (*graph.shape(source), "1")
    )


def _restored(call: Call, input: Term, *_: object, **__: object) -> Term:
    _require(restores_last_dimension(call.node))
    return input


def _length(x: Term) -> Term:
    wide = x.widened()
    squares = (wide * wide).apply("sum")
    # torch gives a norm the gradient 0 at 0, where a bare root would give NaN.
    return x.site(op_computing("sqrt"), squares.compare("eq", 0).where(0, squares))


def _norm(call: Call, input: Term, p: Any = 2, dim: Any = None, keepdim: bool = False) -> Term:
    call.require_last(dim)
    _require(p in (2, "fro") and keepdim)
    return _length(input)


def _normalize(
    call: Call, input: Term, p: float = 2, dim: Any = 1, eps: Value = 1e-12, out: None = None
) -> Term:
    call.require_last(dim)
    _require(p == 2 and out is None)
    return input.site(op_computing("div", by_row=True), input, _clamp(call, _length(input), eps))


def _variance(
    call: Call,
    input: Term,
    dim: Any,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: int | None = None,
) -> Term:
    call.require_last(dim)
    correction = int(unbiased) if correction is None else correction
    _require(keepdim and correction in (0, 1) and not isinstance(dim, bool))
    return input.step("var", input, correction)


def _step(op: str) -> Callable[..., Term]:
    return lambda call, input: input.apply(op)


def _where(call: Call, condition: Term, input: Value, other: Value) -> Term:
    _require(isinstance(condition, Term) and condition.node.dtype == "bool")
    return call.result.step("where", condition, input, other)


_READERS: dict[str, Callable[..., Term]] = {
    **{op: _step(op) for op in ("neg", "sin", "cos")},
    **{op: _compare(op) for op in primitives.COMPARISONS},
    **{op: _reduction(op) for op in ("sum", "mean", "amax")},
    **dict.fromkeys(("div", "truediv", "divide", "true_divide"), _divide),
    **dict.fromkeys(
        ("mul", "multiply"), lambda c, input, other: c.result.step("mul", input, other)
    ),
    **dict.fromkeys(("clamp", "clip", "clamp_min"), _clamp),
    **dict.fromkeys(("norm", "vector_norm"), _norm),
    **dict.fromkeys(("getitem", "unsqueeze"), _restored),
    "add": lambda c, input, other, *, alpha=1: c.result.step(
        "add", input, _scaled(c, other, alpha)
    ),
    "sub": lambda c, input, other, *, alpha=1: c.result.step(
        "sub", input, _scaled(c, other, alpha)
    ),
    "clamp_max": lambda call, input, max: _clamp(call, input, max=max),
    "square": lambda call, input: input * input,
    "reciprocal": lambda call, input: input.site(op_computing("div"), 1, input),
    "negative": _step("neg"),
    "pow": _power,
    "where": _where,
    "normalize": _normalize,
    "var": _variance,
    "leaky_relu": _leaky_relu,
    "hardswish": _hardswish,
    "masked_fill": lambda call, input, mask, value: _where(call, mask, value, input),
    "rsub": lambda call, input, other: call.result.step("sub", other, input),
}


def is_readable(name: str) -> bool:
    return name in _READERS or bool(ops_with_alias(name))


def _site(op: Definition, arguments: Sequence[Value], result: Term) -> Term:
    """Numbers that are known now are compiled in."""
    constants = tuple(None if isinstance(x, Term) else x for x in arguments)
    operands = [x for x in arguments if isinstance(x, Term)]
    return result.site((op.general or op).with_constants(constants), *operands)


def _users_site(op: Definition, arguments: Sequence[Value], result: Term) -> Term:
    operands = [x for x in arguments if isinstance(x, Term)]
    _require(all(x.node.dtype == result.dtype and x.scalar != "number" for x in operands))
    _require(op.argument_count in (None, len(arguments)))
    constants = tuple(None if isinstance(x, Term) else x for x in arguments)
    _require(not depends_on_dtype(op.reference, constants, getattr(torch, result.dtype)))
    return _site(op, arguments, result)


def _op_called(node: fx.Node, result: Term, as_term: Callable[[fx.Node], Term]) -> Term:
    """A call of one of the aliases in an op's record, or of a user's op's reference."""
    fakes: Any = fx.map_arg(graph.arguments(node), graph.value)
    sources = {id(graph.value(arg)): arg for arg in node.all_input_nodes}
    _require(all(graph.is_float_tensor(x) or graph.is_number(x) for x in sources.values()))

    def as_value(given: Any) -> Value:
        if id(given) in sources:
            return as_term(sources[id(given)])
        if isinstance(given, torch.Tensor):  # The signature has cast the first argument.
            return as_term(graph.subject_of(node)).apply("cast")
        _require(is_number(given))
        return given  # type: ignore[no-any-return]

    spelled = ops_with_alias(graph.name(node))
    for op in spelled:
        if arguments := op.signature(*fakes[0], **fakes[1]):
            return _site(op, list(map(as_value, arguments)), result)
    users = None if spelled else users_aliases.op_called(node)
    if users is None:
        raise NotFusable
    operands = list(map(as_value, fakes[0][: users.arity]))
    return _users_site(users, merged(users.constants, operands), result)


def _read(node: fx.Node, term_of: Callable[[fx.Node], tree.Node]) -> Term:
    is_comparison = graph.name(node) in primitives.COMPARISONS and isinstance(
        graph.value(node), torch.Tensor
    )
    _require(graph.is_float_tensor(node) or (is_comparison and not graph.writes_in_place(node)))
    dtype = "float32" if is_comparison else dtype_name(graph.value(node).dtype)

    def as_term(arg: fx.Node) -> Any:
        term = term_of(arg)  # It refuses what is neither a tensor nor a number.
        scalar: Literal["number", "tensor"] | None = "number"
        if not graph.is_number(arg):
            scalar = None if graph.shape(arg) else "tensor"
        return Term(term, dtype, scalar)

    given: Any = fx.map_arg(graph.arguments(node), as_term)
    args, keywords = given
    result = Term(node_of(0), dtype)
    if graph.is_float_cast(node):
        return args[0].apply("cast")  # type: ignore[no-any-return]
    if node.target is tracing.call:
        return _users_site(tracing.op_for(args[0]), [*args[1], *args[2]], result)
    if node.op == "call_method" and node.target == "where" and len(args) > 1:
        args = (args[1], args[0], *args[2:])
    _require(not str(node.target).startswith("__r"))
    try:
        if reader := _READERS.get(graph.name(node)):
            return reader(Call(node, result), *args, **keywords)
        return _op_called(node, result, as_term)
    except (TypeError, AttributeError):  # An overload that is not pointwise, or a complex number.
        raise NotFusable from None


def read_step(node: fx.Node, term_of: Callable[[fx.Node], tree.Node]) -> tree.Node:
    """The node as a tree over `term_of` its arguments. Raises NotFusable."""
    return _read(node, term_of).node
