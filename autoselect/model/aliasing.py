"""Which values of a graph could share memory. Only what is certain to be distinct is called so."""

from collections.abc import Collection, Iterable

import torch
from torch import fx

from autoselect.region import graph

# The graph's inputs may all be views of one tensor: Dynamo does not guard against that.
_OUTSIDE, _NUMBER = "outside", "number"


def _is_a_float_argument(node: fx.Node) -> bool:
    """Dynamo passes one that varies as a tensor of its own, and reads that with `item`."""
    is_scalar = graph.is_plain_tensor(node) and not graph.shape(node)
    is_only_read = all(graph.name(user) == "item" for user in node.users)
    return is_scalar and is_only_read and graph.value(node).dtype == torch.float64


class Aliasing:
    """`allocating` are further nodes whose result is always a new tensor."""

    def __init__(self, nodes: Iterable[fx.Node], allocating: Collection[fx.Node]) -> None:
        #: The node that allocated each value's memory. None where that is not known.
        self._owners: dict[fx.Node, fx.Node | str | None] = {}
        for node in nodes:
            owner: fx.Node | str | None = None
            if node.op in ("placeholder", "get_attr"):
                owner = _NUMBER if _is_a_float_argument(node) else _OUTSIDE
            elif graph.writes_in_place(node) or graph.name(node) in graph.MAY_BE_VIEWS:
                is_known = node in allocating or not graph.writes_in_place(node)
                owner = self._owners.get(graph.subject_of(node)) if is_known else None
            elif node in allocating or graph.name(node) in graph.ALLOCATING:
                owner = None if "out" in node.kwargs else node
            self._owners[node] = owner

    def may_read(self, reader: fx.Node, written: fx.Node) -> bool:
        """Whether any argument of `reader` could lie in the memory of `written`."""
        target = self._owners[written]
        tensors = (arg for arg in reader.all_input_nodes if not graph.is_number(arg))
        return any(target is None or self._owners.get(arg) in (None, target) for arg in tensors)

    def is_private(self, node: fx.Node, readers: Collection[fx.Node]) -> bool:
        """Whether its memory never leaves the graph, and only `readers` could write into it."""
        if not isinstance(owner := self._owners[node], fx.Node):
            return False
        views = [each for each, own in self._owners.items() if own is owner]
        others = (user for view in views for user in view.users if user not in readers)
        return all(
            (user in views or self._owners.get(user) is user or graph.name(user) == "size")
            and not graph.writes_in_place(user)
            for user in others
        )
