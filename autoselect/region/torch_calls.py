"""Reads a torch call as the steps of a region."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch import fx

from autoselect.catalogue import tracing
from autoselect.catalogue.definition import Definition
from autoselect.catalogue.parameters import is_number, merged
from autoselect.catalogue.recording import asks_the_shape, depends_on_dtype
from autoselect.catalogue.registry import BUILT_IN, ops_with_alias
from autoselect.core.dtypes import dtype_name
from autoselect.formula import tree
from autoselect.formula.terms import Term, node_of
from autoselect.region import graph, users_aliases
from autoselect.region.readers import composites, elementary, pointwise, reductions
from autoselect.region.readers.call import Call, NotFusable, Value, require

_READERS = pointwise.READERS | pointwise.MASKS | reductions.READERS
COMPOSITES = (*composites.FUNCTIONS, *composites.LOSSES)
#: The calls, apart from comparisons, in which an operand's last bit can become a whole step.
JUMPING = (
    *(alias for op in BUILT_IN.values() if op.jumps for alias in op.aliases),
    *("sign", "remainder", "mod", "fmod", "atan2", "arctan2"),
)


def is_readable(name: str) -> bool:
    return name in _READERS or name in COMPOSITES or bool(ops_with_alias(name))


def _site(op: Definition, arguments: Sequence[Value], result: Term) -> Term:
    """Numbers that are known now are compiled in."""
    constants = tuple(None if isinstance(x, Term) else x for x in arguments)
    operands = [x for x in arguments if isinstance(x, Term)]
    return result.site((op.general or op).with_constants(constants), *operands)


def _users_site(op: Definition, arguments: Sequence[Value], result: Term) -> Term:
    operands = [x for x in arguments if isinstance(x, Term)]
    require(all(x.node.dtype == result.dtype and x.scalar != "number" for x in operands))
    require(op.argument_count in (None, len(arguments)) and op.reach != "other rows")
    constants = tuple(None if isinstance(x, Term) else x for x in arguments)
    require(not depends_on_dtype(op.reference, constants, getattr(torch, result.dtype)))
    require(not asks_the_shape(op.reference, constants))
    return _site(op, arguments, result)


def _op_called(
    node: fx.Node, result: Term, as_term: Callable[[fx.Node], Term], users: Definition | None
) -> Term:
    """A call of one of the aliases in an op's record, or else of the `users` op's reference."""
    fakes: Any = fx.map_arg(graph.arguments(node), graph.value)
    sources = {id(graph.value(arg)): arg for arg in node.all_input_nodes}
    require(all(graph.is_float_tensor(x) or graph.is_number(x) for x in sources.values()))

    def as_value(given: Any) -> Value:
        if id(given) in sources:
            return as_term(sources[id(given)])
        if isinstance(given, torch.Tensor):  # The signature has cast the first argument.
            return as_term(graph.subject_of(node)).apply("cast")
        require(is_number(given))
        return given  # type: ignore[no-any-return]

    if users is not None:
        operands = list(map(as_value, fakes[0][: users.arity]))
        return _users_site(users, merged(users.constants, operands), result)
    for op in ops_with_alias(graph.name(node)):
        if arguments := op.signature(*fakes[0], **fakes[1]):
            return _site(op, list(map(as_value, arguments)), result)
    raise NotFusable


def _takes(node: fx.Node, arg: fx.Node) -> bool:
    is_index = graph.name(node) == "gather" and arg is not graph.subject_of(node)
    if is_index and graph.is_plain_tensor(arg):
        return bool(graph.value(arg).dtype == torch.int64)
    return graph.is_float_tensor(arg) or graph.is_mask(arg) or graph.is_number(arg)


def _read(node: fx.Node, term_of: Callable[[fx.Node], tree.Node], finds_users_ops: bool) -> Term:
    name, is_alias = graph.name(node), graph.is_alias(node)
    is_mask = graph.is_mask(node) and (is_alias or name in pointwise.MASKS)
    require(graph.is_float_tensor(node) or (is_mask and not graph.writes_in_place(node)))
    require(all(_takes(node, arg) for arg in node.all_input_nodes))
    dtype = "float32" if is_mask else dtype_name(graph.value(node).dtype)

    def as_term(arg: fx.Node) -> Any:
        scalar: Literal["number", "tensor"] | None = "number"
        if not graph.is_number(arg):
            scalar = None if graph.shape(arg) else "tensor"
        return Term(term_of(arg), dtype, scalar)

    given: Any = fx.map_arg(graph.arguments(node), as_term)
    (args, keywords), call = given, Call(node, Term(node_of(0), dtype))
    if is_alias:
        source: Term = as_term(graph.subject_of(node))
        return (
            call.rounding(elementary.detach(source)) if name == "detach" and not is_mask else source
        )
    if graph.is_float_cast(node):
        return args[0].apply("cast")  # type: ignore[no-any-return]
    if node.target is tracing.call:
        return _users_site(tracing.op_for(args[0]), [*args[1], *args[2]], call.result)
    if node.op == "call_method" and node.target == "where" and len(args) > 1:
        args = (args[1], args[0], *args[2:])
    require(not str(node.target).startswith("__r"))
    try:
        if reader := _READERS.get(name):
            return reader(call, *args, **keywords)
        may_be_users = finds_users_ops and not ops_with_alias(name)
        users = users_aliases.op_called(node) if may_be_users else None
        if users is None and name in COMPOSITES:
            return composites.read(call, *args, **keywords)
        return _op_called(node, call.result, as_term, users)
    except (TypeError, AttributeError):  # An overload that is not pointwise, or a complex number.
        raise NotFusable from None


def read_step(
    node: fx.Node, term_of: Callable[[fx.Node], tree.Node], finds_users_ops: bool = True
) -> tree.Node:
    """The node as a tree over `term_of` its arguments. Raises NotFusable."""
    return _read(node, term_of, finds_users_ops).node
