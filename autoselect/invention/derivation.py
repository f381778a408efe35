"""The best-first search for cheaper forms of a formula."""

import heapq
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

from autoselect.formula import matching, tree
from autoselect.formula.tree import Node
from autoselect.invention.cost import Cost, is_scalar
from autoselect.invention.identities import fold, folded, identities_for

#: A search screens at most this many forms. A count, unlike a time, gives the same forms each run.
BUDGET = 48
#: It also ends once this many precise forms in a row have been no cheaper than an earlier one.
PATIENCE = 6


def _with(formula: Node, order: Sequence[Node], old: Node, new: Node) -> Node:
    """`order` is the formula's nodes. Only those above `old` are rebuilt, and folded again."""
    changed = {old: new}
    for node in order:
        if any(arg in changed for arg in node.args):
            args = [changed.get(arg, arg) for arg in node.args]
            changed[node] = fold(tree.node(node.op, node.dtype, args, node.value))
    return changed[formula]


def _instance(right: Node, operands: Sequence[Node]) -> Node:
    if right.op == "input":
        return operands[right.value]  # type: ignore[no-any-return]
    args = [_instance(arg, operands) for arg in right.args]
    return fold(tree.node(right.op, right.dtype, args, right.value))


def _rewrites(formula: Node, cost: Cost) -> Iterator[Node]:
    """Each that one identity gives. Scalar work is left as it is, since it costs nothing."""
    identities, varies = identities_for(cost.instructions), cost.varies(formula)
    order = list(varies)
    for node in order:
        if node.dtype != "float32" or is_scalar(varies[node]):
            continue
        for left, right in identities.get(matching.function_of(node), ()):
            for operands in matching.matches(left, node, is_literal=True):
                yield _with(formula, order, node, _instance(right, operands))


def derive(starts: Sequence[Node], cost: Cost, is_precise: Callable[[Node], bool]) -> list[Node]:
    """The precise forms that it meets. One that is not precise is not rewritten further."""
    serial, seen = itertools.count(), set(map(folded, starts))
    waiting = [(cost(form), next(serial), form) for form in dict.fromkeys(map(folded, starts))]
    heapq.heapify(waiting)
    found: dict[Node, float] = {}
    idle = 0
    for _ in range(BUDGET):
        if not waiting or idle >= PATIENCE:
            break
        price, _, form = heapq.heappop(waiting)
        if not is_precise(form):
            continue
        idle = idle + 1 if found and price >= min(found.values()) else 0
        found[form] = price
        for other in _rewrites(form, cost):
            if other not in seen:
                seen.add(other)
                if (price := cost(other)) < math.inf:
                    heapq.heappush(waiting, (price, next(serial), other))
    return list(found)
