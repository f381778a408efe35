"""Reads a whole region as one op or one familiar layer, which an implementation may compute.

Casts are ignored and nothing here is exact, since the gate judges against the user's own code.
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

from autoselect.catalogue import built_in, row_ops, vendor
from autoselect.catalogue.definition import Definition
from autoselect.catalogue.implementation import Implementation
from autoselect.catalogue.parameters import merged
from autoselect.formula import tree
from autoselect.formula.matching import matches
from autoselect.formula.terms import unmarked
from autoselect.formula.tree import Node

# A mask fills with this, or with less.
_HIGHEST_FILL = -1e4


class Layer(NamedTuple):
    """An argument is a node where it comes from the region's operands, and else a plain value."""

    computes: Definition | str
    arguments: tuple[Any, ...]

    @property
    def implementations(self) -> list[Implementation]:
        op = self.computes
        name = op if isinstance(op, str) else op.built_in and op.name
        vendors = [vendor.BY_NAME[name]] if name in vendor.BY_NAME else []
        return vendors if isinstance(op, str) else [*vendors, *op.implementations.values()]


def _is_call_of(node: Node, op: Definition) -> bool:
    return node.op == "site" and (node.value.general or node.value) is op


def _arguments_of(site: Node) -> list[Any]:
    op: Definition = site.value
    given = merged(op.constants, site.args)
    absent = {op.parameters.names.index(name) for name in op.optional_operands}
    return [None if k in absent and not isinstance(x, Node) else x for k, x in enumerate(given)]


@functools.cache
def _norm_patterns() -> list[Node]:
    x, eps, weight = tree.arguments(["float32"] * 3)
    square = tree.node("mean", "float32", [x * x]) + eps
    plain = [x * tree.apply("rsqrt", square), x / tree.apply("sqrt", square)]
    return [*(normed * weight for normed in plain), *plain]


def _rms_norms(root: Node) -> Iterator[tuple[Any, ...]]:
    """Each as what is normed, its weight and its eps."""
    if _is_call_of(root, row_ops.rms_norm):
        yield tuple(_arguments_of(root))
    for site, weight in (root.args, root.args[::-1]) if root.op == "mul" else ():
        if _is_call_of(site, row_ops.rms_norm) and (arguments := _arguments_of(site))[1] is None:
            yield arguments[0], weight, arguments[2]
    for pattern in _norm_patterns():
        for x, eps, *weights in matches(pattern, root):
            yield x, weights[0] if weights else None, eps


def _scaled(node: Node) -> Iterator[tuple[Any, Any]]:
    """Each way to see it as a tensor and its factor."""
    yield node, 1.0
    if node.op == "mul":
        yield from (node.args, node.args[::-1])  # type: ignore[misc]
    elif node.op == "div" and node.args[1].op == "const" and node.args[1].value:
        yield node.args[0], 1 / node.args[1].value


def _masked_softmaxes(root: Node) -> Iterator[tuple[Any, ...]]:
    if not _is_call_of(root, row_ops.softmax) or root.args[0].op != "where":
        return
    mask, *branches = root.args[0].args
    if mask.op == "not":
        mask, branches = mask.args[0], branches[::-1]
    for mask_keeps, (fill, scores) in ((False, branches), (True, branches[::-1])):
        if fill.op == "const" and fill.value <= _HIGHEST_FILL:
            yield from ((x, mask, scale, mask_keeps, fill) for x, scale in _scaled(scores))


def _readings(root: Node) -> Iterator[Layer]:
    *earlier, last = tree.results(root)
    if earlier:
        for x, *rest in _rms_norms(last):
            if earlier == [x] and x.op == "add":
                yield Layer("add_rms_norm", (*x.args, *rest))
        return
    if root.op == "site":
        yield Layer(root.value.general or root.value, tuple(_arguments_of(root)))
    yield from (Layer(row_ops.rms_norm, found) for found in _rms_norms(root))
    yield from (Layer("masked_softmax", found) for found in _masked_softmaxes(root))
    for gate, up in (root.args, root.args[::-1]) if root.op == "mul" else ():
        if _is_call_of(gate, built_in.silu):
            yield Layer("swiglu", (gate.args[0], up))


@functools.lru_cache(maxsize=256)
def read(formula: Node) -> list[Layer]:
    """The readings whose arguments are all operands or constants."""
    found = []
    for computes, given in _readings(tree.without("cast", unmarked(formula))):
        arguments = tuple(x.value if isinstance(x, Node) and x.op == "const" else x for x in given)
        if all(x.op == "input" for x in arguments if isinstance(x, Node)):
            found.append(Layer(computes, arguments))
    return found
