"""The calls that reduce the last dimension, or everything.

`keepdim` changes nothing here, since a row's value is the same all along the row.
"""

from typing import Any

from autoselect.catalogue import built_in
from autoselect.core.dtypes import FLOATS
from autoselect.formula import tree
from autoselect.formula.terms import Term, composite
from autoselect.region import graph
from autoselect.region.readers import elementary
from autoselect.region.readers.call import Call, Reader, Value, require
from autoselect.region.readers.pointwise import clamp

_LARGEST = FLOATS["float32"].largest


def total(terms: Term, kind: str) -> Term:
    own = terms.dtype
    return Term(tree.node("total", own, [tree.convert(terms.node, own)], kind), own)


def _adding(op: str) -> Reader:
    def read(call: Call, input: Term, dim: Any = None, keepdim: bool = False) -> Term:
        rank = len(call.input_shape)
        require(rank)
        is_every_one = isinstance(dim, tuple | list) and len(dim) == rank > 1
        if dim is None or is_every_one:
            return total(input, op)
        call.require_last(dim)
        return input.apply(op)

    return read


def _extremum(op: str, is_least: bool = False) -> Reader:
    def read(call: Call, input: Term, dim: Any = None, keepdim: bool = False) -> Term:
        call.require_last(dim)
        return -(-input).apply(op) if is_least else input.apply(op)

    return read


@composite(lambda g, y, squares: [squares.compare("eq", 0).where(0, g)])
def _flat_at_zero(squares: Term) -> Term:
    """torch gives a norm the gradient 0 at 0, where a bare root would give NaN."""
    return squares


def _length(x: Term) -> Term:
    return x.site(built_in.sqrt, _flat_at_zero((x.widened() * x.widened()).apply("sum")))


def _norm(
    call: Call, input: Term, p: Any = None, dim: Any = None, keepdim: bool = False, ord: Any = None
) -> Term:
    call.require_last(dim)
    order = p if ord is None else ord
    require(order in (None, 1, 2, "fro"))
    return abs(input).apply("sum") if order == 1 else _length(input)


def _normalize(
    call: Call, input: Term, p: float = 2, dim: Any = 1, eps: Value = 1e-12, out: None = None
) -> Term:
    call.require_last(dim)
    require(p == 2 and out is None)
    return input.site(built_in.normalise, input, clamp(call, _length(input), eps))


def _spread(op: str) -> Reader:
    def read(
        call: Call,
        input: Term,
        dim: Any = None,
        unbiased: bool = True,
        keepdim: bool = False,
        *,
        correction: int | None = None,
    ) -> Term:
        call.require_last(dim)
        correction = int(unbiased) if correction is None else correction
        require(correction in (0, 1))
        return input.step(op, input, correction)

    return read


@composite()
def logsumexp(x: Term) -> Term:
    """The shift cancels, so it has no gradient. A NaN that `max` skips comes through the sum."""
    shift = elementary.detach(x.apply("max").clamp(-_LARGEST, _LARGEST))
    return (x - shift).site(built_in.exp).apply("sum").apply("log") + shift


def _logsumexp(call: Call, input: Term, dim: Any, keepdim: bool = False) -> Term:
    call.require_last(dim)
    return call.rounding(logsumexp(input))


def _gather(call: Call, input: Term, dim: Any, index: Term) -> Term:
    call.require_last(dim)
    [indices] = (x for x in call.node.all_input_nodes if x is not graph.subject_of(call.node))
    advice = "a region gathers one value from each row, along the last dimension"
    require(graph.shape(indices) == (*call.input_shape[:-1], "1"), advice)
    return input.step("gather", input, index)


READERS: dict[str, Reader] = {
    "sum": _adding("sum"),
    "mean": _adding("mean"),
    "amax": _extremum("amax"),
    "amin": _extremum("amax", is_least=True),
    "first_max": _extremum("first_max"),
    "first_min": _extremum("first_max", is_least=True),
    "norm": _norm,
    "vector_norm": _norm,
    "normalize": _normalize,
    "var": _spread("var"),
    "std": _spread("std"),
    "logsumexp": _logsumexp,
    "gather": _gather,
}
