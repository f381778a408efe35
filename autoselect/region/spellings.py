"""What each way of writing a pointwise op means, as the steps of a region."""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import fx

from autoselect.catalogue import tracing
from autoselect.catalogue.registry import op_computing, ops_spelled
from autoselect.dtypes import FLOATS, dtype_name
from autoselect.formula import primitives, tree
from autoselect.formula.terms import BOTH_BOUNDS, PART_OF_SUM, Term, node_of
from autoselect.region import graph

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
    if isinstance(exponent, Term):
        _require(input == 2)
        return exponent.site(op_computing("exp2"))
    assert isinstance(input, Term)
    if exponent in (0.5, -0.5):
        return input.site(op_computing("sqrt" if exponent > 0 else "rsqrt"))
    _require(exponent in (2, 3, 4, -1, -2))
    product = functools.reduce(Term.__mul__, [input.widened()] * abs(int(exponent)))
    if exponent < 0:
        return input.site(op_computing("div"), 1, product)
    return Term(tree.node("mul", input.dtype, product.node.args), input.dtype)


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
        and graph.name(source) in ("sum", "mean")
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


def _rms_norm(
    call: Call, input: Term, normalized_shape: Any, weight: Term | None = None, eps: Any = None
) -> Term:
    # For half types, torch releases differ on whose epsilon is the default.
    _require(len(normalized_shape) == 1 and (eps is not None or input.node.dtype == "float32"))
    wide = input.widened()
    scale = (
        (wide * wide).apply("mean") + (FLOATS["float32"].epsilon if eps is None else eps)
    ).site(op_computing("rsqrt"))
    return input * scale if weight is None else input.step("mul", wide * scale, weight)


def _step(op: str) -> Callable[..., Term]:
    return lambda call, input: input.apply(op)


def _where(call: Call, condition: Term, input: Value, other: Value) -> Term:
    _require(isinstance(condition, Term) and condition.node.dtype == "bool")
    return call.result.step("where", condition, input, other)


_READERS: dict[str, Callable[..., Term]] = {
    **{op: _step(op) for op in ("neg", "erf")},
    **{op: _compare(op) for op in primitives.COMPARISONS},
    **{op: _reduction(op) for op in ("sum", "mean")},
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
    "rms_norm": _rms_norm,
}


def _op_called(node: fx.Node, result: Term, as_term: Callable[[fx.Node], Term]) -> Term:
    """A call of one of the spellings in an op's record."""
    fakes: Any = fx.map_arg(graph.arguments(node), graph.value)
    args, keywords = fakes
    sources = {id(graph.value(arg)): arg for arg in node.all_input_nodes}
    for op in ops_spelled(graph.name(node)):
        if given := op.signature(*args, **keywords):
            _require(all(graph.is_float_tensor(sources.get(id(x))) for x in given))
            return result.site(op, *(as_term(sources[id(x)]) for x in given))
    raise NotFusable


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
        op = tracing.op_for(args[0])
        _require(op.arity == len(args[1]) and all(x.node.dtype == dtype for x in args[1]))
        return result.site(op, *args[1])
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
