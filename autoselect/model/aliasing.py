"""Which values of a graph could share memory. Only what is certain to be distinct is called so."""

from collections.abc import Collection, Iterable

from torch import fx

from autoselect.region import graph

# The graph's inputs may all be views of one tensor: Dynamo does not guard against that.
_OUTSIDE = "outside"


class Aliasing:
    """`allocating` are further nodes whose result is always a new tensor."""

    def __init__(self, nodes: Iterable[fx.Node], allocating: Collection[fx.Node]) -> None:
        #: The node that allocated each value's memory. None where that is not known.
        self._owners: dict[fx.Node, fx.Node | str | None] = {}
        for node in nodes:
            owner: fx.Node | str | None = None
            if node.op in ("placeholder", "get_attr"):
                owner = _OUTSIDE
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
        return any(target is None or self._owners[arg] in (None, target) for arg in tensors)
