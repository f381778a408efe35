"""A region as it lies in its graph, and the questions that its steps can answer."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from torch import fx

from autoselect.formula.program import Extent
from autoselect.formula.tree import Node
from autoselect.region import graph
from autoselect.runtime.call_counts import Ending


@dataclass(frozen=True)
class Chain:
    """`steps` and `results` are in graph order. The last fields are as a `Region` has them."""

    steps: list[fx.Node]
    operands: list[fx.Node]
    results: list[fx.Node]
    #: The steps that work on whole rows.
    reducing: Collection[fx.Node]
    #: The step that names the region and its place.
    first_site: fx.Node
    ending: Ending | None
    formula: Node
    extent: Extent
    destinations: Mapping[int, int]
    private: frozenset[int]
    keeps_bits: bool


def memory_of(node: fx.Node, members: Collection[fx.Node]) -> fx.Node:
    """The step that allocated it, or else the operand that it lies in."""
    while node in members and (graph.writes_in_place(node) or graph.is_alias(node)):
        node = graph.subject_of(node)
    return node


def last_writes(members: list[fx.Node]) -> dict[fx.Node, fx.Node]:
    """For each operand that is written, the last step to do so."""
    writes = {memory_of(node, members): node for node in members if graph.writes_in_place(node)}
    return {target: node for target, node in writes.items() if target not in members}


def read_outside(members: list[fx.Node]) -> list[fx.Node]:
    """With the last step, even if nothing reads it."""
    inside = set(members)
    return [node for node in members if not node.users or not inside.issuperset(node.users)]


def results_of(members: list[fx.Node]) -> list[fx.Node]:
    visible = {*read_outside(members), *last_writes(members).values()}
    return [node for node in members if node in visible]


def operands_of(members: list[fx.Node]) -> list[fx.Node]:
    inputs = (arg for node in members for arg in node.all_input_nodes if arg not in members)
    return list(dict.fromkeys(inputs))
