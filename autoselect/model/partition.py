"""Finds the regions of a graph: chains of pointwise steps that end in one value, or in a few."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from autoselect.core.dtypes import dtype_name
from autoselect.core.errors import UnsupportedError
from autoselect.formula import tree
from autoselect.formula.terms import reduces, sites
from autoselect.formula.tree import Node
from autoselect.model.aliasing import Aliasing
from autoselect.region import graph, references, written_out
from autoselect.region.roundings import feeding_roundings
from autoselect.region.torch_calls import NotFusable, read_step, restores_last_dimension

MAX_STEPS = 48
MAX_OPERANDS = 12
MAX_RESULTS = 4


@dataclass(frozen=True)
class Chain:
    """`steps` and `results` are in graph order. `destination` is an operand that is written."""

    steps: list[fx.Node]
    operands: list[fx.Node]
    results: list[fx.Node]
    formula: Node
    destination: int | None
    #: The step that names the region and its place.
    first_site: fx.Node


def _operand(node: fx.Node, position: int, device: torch.device) -> Node:
    fake = graph.value(node)
    if graph.is_number(node):
        return tree.argument(position, "float32")
    if not isinstance(fake, torch.Tensor) or fake.device != device:
        raise NotFusable
    if not graph.is_float_tensor(node) and fake.dtype != torch.bool:
        raise NotFusable
    return tree.argument(position, dtype_name(fake.dtype))


def _alone(node: fx.Node) -> Node | None:
    """What the node computes from its own arguments, if it can be a step at all."""
    if node.op not in ("call_function", "call_method") or not node.all_input_nodes:
        return None
    try:
        inputs = node.all_input_nodes
        step = read_step(node, lambda n: _operand(n, inputs.index(n), graph.value(node).device))
        references.expanded(step)  # It refuses a user's op with no variant and no trace.
        return step
    except (NotFusable, UnsupportedError):
        return None


def _keeps_its_rows(reducing: fx.Node) -> bool:
    """As a softmax does, and a sum does not."""
    shape = graph.shape(reducing)
    return shape == graph.shape(graph.subject_of(reducing)) and shape[-1:] != ("1",)


def _results(members: list[fx.Node]) -> list[fx.Node]:
    """The steps that other code reads, and the last step even if none does."""
    inside = set(members)
    return [node for node in members if not node.users or not inside.issuperset(node.users)]


class _Partition:
    def __init__(self, nodes: list[fx.Node], most_results: int) -> None:
        self.nodes, self.most_results = nodes, most_results
        self.positions = {node: position for position, node in enumerate(nodes)}
        untouchable = feeding_roundings(nodes)
        self.readings = {node: step for node in nodes if (step := _alone(node))}
        self.free = set(self.readings) - untouchable
        self.reducing = {node for node, step in self.readings.items() if reduces(step)}
        self.with_sites = {node for node, step in self.readings.items() if sites(step)}
        self.unfused = {
            node
            for node, step in self.readings.items()
            if any(references.can_only_be_fitted(site.value) for site in sites(step))
        }
        self.aliasing = Aliasing(nodes, self.readings)

    def _fits(self, node: fx.Node, root: fx.Node) -> bool:
        full = graph.shape(root)
        # A comparison must see the rounded value that eager torch compares.
        if any(
            user in self.readings and self.readings[user].dtype == "bool" for user in node.users
        ):
            return False
        if restores_last_dimension(node):
            source = graph.subject_of(node)
            return source in self.free and len(source.users) == 1
        if node in self.reducing:
            return full[-1:] != ("1",) and graph.shape(graph.subject_of(node)) == full
        # A site with fewer elements than the result would be computed again for each row.
        return graph.shape(node) in (full, (*full[:-1], "1"), ()) or node not in self.with_sites

    def _may_be_a_result(self, node: fx.Node, members: list[fx.Node]) -> bool:
        """Whether a step that other code also reads may join, as a further result.

        Not in training: that code could ask for its gradient, which would then lack our part.
        """
        root = members[0]
        others = (user for user in node.users if user not in members)
        return (
            len(_results(members)) < self.most_results
            and graph.is_float_tensor(node)
            and graph.shape(node) == graph.shape(root)
            and all(self.positions[user] > self.positions[root] for user in others)
            and not any(graph.value(step).requires_grad for step in (node, *members))
            and not any(map(graph.writes_in_place, (node, *members)))
        )

    def _may_join(self, node: fx.Node, members: list[fx.Node]) -> bool:
        if self.unfused.intersection([node, members[0]]):
            return False
        if graph.writes_in_place(node) and len(_results(members)) > 1:
            return False
        is_inner = set(node.users) <= set(members)
        return (is_inner or self._may_be_a_result(node, members)) and self._fits(node, members[0])

    def _grow(self, position: int, barred: set[fx.Node]) -> list[fx.Node]:
        root = self.nodes[position]
        if not self._fits_as_root(root):
            return []
        members, wanted = [root], set(root.all_input_nodes)
        for node in map(self.nodes.__getitem__, reversed(range(position))):
            if len(members) == MAX_STEPS or not wanted & self.free:
                break
            joins = node in wanted and node in self.free and node not in barred
            wanted.discard(node)
            if joins and self._may_join(node, members):
                members.append(node)
                wanted.update(node.all_input_nodes)
            elif graph.writes_in_place(node) or not (
                node in self.readings or graph.has_no_effect(node)
            ):
                break
        return members[::-1]

    def _fits_as_root(self, root: fx.Node) -> bool:
        step = self.readings[root]
        keeps_shape = root not in self.reducing or _keeps_its_rows(root)
        return step.dtype != "bool" and keeps_shape and not restores_last_dimension(root)

    def _is_read_meanwhile(self, write: fx.Node, members: list[fx.Node]) -> bool:
        """A region runs where its last step stood, so nodes before that would miss the write."""
        node = write
        while node is not members[-1]:
            node = node.next
            if node not in members and self.aliasing.may_read(node, write):
                return True
        return False

    def _misfit(self, members: list[fx.Node]) -> fx.Node | None:
        """A step that cannot stay, given what its arguments turned out to be."""
        in_place_chain = [members[-1]]
        while in_place_chain[-1] in members and graph.writes_in_place(in_place_chain[-1]):
            in_place_chain.append(graph.subject_of(in_place_chain[-1]))
        for node in reversed(members):
            outside = [arg for arg in node.all_input_nodes if arg not in members]
            writes_outside = graph.writes_in_place(node) and graph.subject_of(node) in outside
            if (
                (writes_outside and node not in in_place_chain)
                or (writes_outside and self._is_read_meanwhile(node, members))
                or (outside and restores_last_dimension(node))
            ):
                return node
        return None

    def _chain(self, position: int) -> Chain | None:
        barred: set[fx.Node] = set()
        while (members := self._grow(position, barred)) and (misfit := self._misfit(members)):
            if misfit is members[-1]:
                return None
            barred.add(misfit)
        inputs = (arg for node in members for arg in node.all_input_nodes if arg not in members)
        operands = list(dict.fromkeys(inputs))
        if not members or len(operands) > MAX_OPERANDS:
            return None
        device = graph.value(members[-1]).device
        terms = {node: _operand(node, k, device) for k, node in enumerate(operands)}
        for node in members:
            terms[node] = read_step(node, terms.__getitem__)
        results = _results(members)
        formula = tree.together([terms[node] for node in results])
        if not sites(written_out.recognise(formula)):
            if len(members) == MAX_STEPS:  # Or each of them would be tried again as a last step.
                self.free -= set(members)
            return None
        target = members[-1]
        while target in members and graph.writes_in_place(target):
            target = graph.subject_of(target)
        destination = operands.index(target) if target in operands else None
        first_site = next((node for node in members if node in self.with_sites), members[-1])
        return Chain(members, operands, results, formula, destination, first_site)

    def chains(self) -> Iterator[Chain]:
        for position in reversed(range(len(self.nodes))):
            if self.nodes[position] in self.free and (chain := self._chain(position)):
                self.free -= set(chain.steps)
                yield chain


def _spell_out_for_norms(size: fx.Node, lengths: Sequence[fx.Node | int]) -> None:
    """A dynamic `x.shape[-1:]` is a node, and a region takes only tensors and numbers."""
    for user in [u for u in size.users if graph.name(u) in ("layer_norm", "rms_norm")]:
        arguments: Any = fx.map_arg(
            (user.args, user.kwargs), lambda arg: tuple(lengths) if arg is size else arg
        )
        user.args, user.kwargs = arguments
    if not size.users:
        size.graph.erase_node(size)


def normalise(dynamo_graph: fx.Graph) -> None:
    """Make the graph's edges tell the whole story, without changing what it does."""
    # After `y.relu_()`, a use of y is a use of that step.
    first_name: dict[fx.Node, fx.Node] = {}
    latest_name: dict[fx.Node, fx.Node] = {}
    for node in list(dynamo_graph.nodes):
        for arg in node.all_input_nodes:
            if (latest := latest_name.get(first_name.get(arg, arg), arg)) is not arg:
                node.replace_input_with(arg, latest)
        source = graph.subject_of(node)
        if node.target is torch.Size and isinstance(source, list | tuple):
            _spell_out_for_norms(node, source)
        elif graph.is_float_cast(node):
            dtype = graph.value(node).dtype
            node.target, node.args, node.kwargs = "to", (source, dtype), {}
            if graph.value(source).dtype == dtype:  # It returns its argument itself.
                node.replace_all_uses_with(source)
                dynamo_graph.erase_node(node)
        elif graph.writes_in_place(node) and graph.is_float_tensor(source) and _alone(node):
            first_name[node] = first_name.get(source, source)
            latest_name[first_name[node]] = node


def find_chains(dynamo_graph: fx.Graph, most_results: int = MAX_RESULTS) -> list[Chain]:
    """From the last to the first."""
    return list(_Partition(list(dynamo_graph.nodes), most_results).chains())
