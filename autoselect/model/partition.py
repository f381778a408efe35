"""Finds the regions of a graph. Each grows backwards from its last step."""

from collections import defaultdict
from collections.abc import Iterator

from torch import fx

from autoselect.formula import tree
from autoselect.formula.terms import reduces
from autoselect.formula.tree import Node
from autoselect.model import endings, frames, steps
from autoselect.model.aliasing import Aliasing
from autoselect.model.chain import (
    Chain,
    last_writes,
    memory_of,
    operands_of,
    read_outside,
    results_of,
)
from autoselect.model.endings import MAX_OPERANDS, MAX_RESULTS, MAX_STEPS
from autoselect.model.frames import Frame
from autoselect.region import decompositions, graph
from autoselect.region.graph import Shape
from autoselect.region.readers.call import NotFusable
from autoselect.region.roundings import exactly, feeding_roundings, is_exact
from autoselect.runtime.call_counts import Ending

# The steps of a region in the making, each with its place. The last step comes first.
Places = dict[fx.Node, Shape]


class Partition:
    def __init__(self, dynamo_graph: fx.Graph, most_results: int = MAX_RESULTS) -> None:
        self.nodes, self._most_results = list(dynamo_graph.nodes), most_results
        self._positions = {node: position for position, node in enumerate(self.nodes)}
        self.feeding = feeding_roundings(self.nodes)
        self.readings = {node: steps.reading(node) for node in self.nodes}
        self._steps = {node: x for node, x in self.readings.items() if isinstance(x, Node)}
        self._free = {node for node in self._steps if node not in self.feeding or is_exact(node)}
        self._reducing = {node for node, step in self._steps.items() if reduces(step)}
        self._costly = {node for node, step in self._steps.items() if steps.is_costly(step)}
        self._unfused = {node for node, x in self._steps.items() if steps.runs_alone(x)}
        self._aliasing = Aliasing(self.nodes, {n for n in self._steps if not graph.is_alias(n)})
        #: Why a step could not join the region of one that reads it.
        self._obstacles: dict[fx.Node, str] = {}

    def _frames(self, root: fx.Node) -> Iterator[Frame]:
        """Those that a region with this last step could have, the best first."""
        step, sizes = self._steps[root], graph.without_ones(graph.shape(root))
        if step.op == "total":
            yield Frame(graph.shape(graph.subject_of(root)), step.value)
            return
        pending, seen = [root], {root}
        while pending:
            node = pending.pop()
            if node not in self._reducing:
                alike = (x for x in node.all_input_nodes if x in self._free and x not in seen)
                earlier = [x for x in alike if graph.without_ones(graph.shape(x)) == sizes]
                pending += earlier
                seen.update(earlier)
            elif (rows := graph.shape(graph.subject_of(node))) != graph.shape(node):
                yield Frame(rows, "row values")
                break
        yield Frame(graph.shape(root))

    def _argument_places(self, node: fx.Node, place: Shape, frame: Frame) -> Places:
        tensors = [arg for arg in node.all_input_nodes if not graph.is_number(arg)]
        if graph.is_alias(node):
            return dict.fromkeys(tensors, place)
        shape = frame.shape if self._steps[node].op == "total" else graph.shape(node)
        rows = graph.subject_of(node) if node in self._reducing else None
        if rows and graph.name(node) != "gather":  # Its other arguments broadcast with its rows.
            shape, place = graph.shape(rows), frame.shape
        return {
            arg: frame.shape if arg is rows else frames.place_of_argument(arg, shape, place)
            for arg in tensors
        }

    def _fits(self, node: fx.Node, place: Shape, frame: Frame) -> bool:
        if node in self._reducing:
            return frame.holds_rows_of(node, place)
        is_worth_sharing = node in self._costly or graph.is_alias(node)
        return not (is_worth_sharing and frame.is_shared_by_rows(place))

    def _may_be_a_result(self, node: fx.Node, members: list[fx.Node], frame: Frame) -> bool:
        """Whether a step that other code also reads may join, as a further result.

        Not in training: that code could ask for its gradient, which would then lack our part.
        """
        root = members[0]
        others = (user for user in node.users if user not in members)
        return (
            len(read_outside(members)) < self._most_results
            and frame.extent == "elements"
            and self._may_be_stored(node)
            and graph.shape(node) == graph.shape(root)
            and all(self._positions[user] > self._positions[root] for user in others)
            and not any(map(steps.is_tracked, (node, *members)))
        )

    def _may_be_stored(self, node: fx.Node) -> bool:
        return graph.is_float_tensor(node) and steps.does_work(node) and node not in self.feeding

    def _obstacle(
        self, node: fx.Node, wanted_at: set[Shape], members: list[fx.Node], frame: Frame
    ) -> str | None:
        if self._unfused.intersection([node, members[0]]):
            return endings.ALONE
        if self._steps[node].op == "total":
            return endings.TOTAL
        if len(wanted_at) > 1 or not self._fits(node, min(wanted_at), frame):
            return endings.OTHER_SHAPE
        is_inner = set(node.users) <= set(members)
        return None if is_inner or self._may_be_a_result(node, members, frame) else endings.SHARED

    def _grow(self, root: fx.Node, frame: Frame, barred: set[fx.Node]) -> Places:
        places: Places = {}
        wanted: defaultdict[fx.Node, set[Shape]] = defaultdict(set)

        def add(node: fx.Node, place: Shape) -> None:
            places[node] = place
            for arg, own in self._argument_places(node, place, frame).items():
                if arg in self._free and arg not in barred:
                    wanted[arg].add(own)

        add(root, frame.of_result)
        for node in reversed(self.nodes[: self._positions[root]]):
            if not wanted or len(places) == MAX_STEPS:
                self._obstacles |= dict.fromkeys(wanted, endings.TOO_LONG)
                break
            if wanted_at := wanted.pop(node, None):
                if (obstacle := self._obstacle(node, wanted_at, list(places), frame)) is None:
                    add(node, *wanted_at)
                    continue
                self._obstacles[node] = obstacle
            if graph.writes_in_place(node) or not (
                node in self._steps or graph.has_no_effect(node)
            ):
                self._obstacles |= dict.fromkeys(wanted, endings.WRITTEN_BETWEEN)
                break
        return places

    def _is_read_meanwhile(self, write: fx.Node, members: list[fx.Node]) -> bool:
        """A region runs where its last step stood, so nodes before that would miss the write."""
        node = write
        while node is not members[-1]:
            node = node.next
            if node not in members and self._aliasing.may_read(node, write):
                return True
        return False

    def _unsafe_write(self, places: Places, frame: Frame) -> fx.Node | None:
        """A step that writes into an operand, and cannot."""
        members = list(places)[::-1]
        writes, is_crowded = last_writes(members), len(results_of(members)) > self._most_results
        is_tracked = any(map(steps.is_tracked, members))
        for node in filter(graph.writes_in_place, members):
            if (target := graph.subject_of(node)) not in writes:
                continue
            is_further = writes[target] is not members[-1]
            is_whole = frame.extent == "elements" and graph.shape(node) == frame.shape
            if (
                not (is_whole and self._may_be_stored(writes[target]))
                or (is_further and (is_crowded or is_tracked))
                or self._is_read_meanwhile(node, members)
            ):
                return node
        return None

    @staticmethod
    def _needless_alias(members: list[fx.Node]) -> fx.Node | None:
        """One of an operand, or of memory that a later step changes behind its back."""
        for position, node in enumerate(members):
            if graph.is_alias(node):
                writes = filter(graph.writes_in_place, members[position:])
                is_written = memory_of(node, members) in (memory_of(w, members) for w in writes)
                if is_written or graph.subject_of(node) not in members:
                    return node
        return None

    @staticmethod
    def _blocking_a_gradient(members: list[fx.Node]) -> fx.Node | None:
        """A step that reads an operand which needs a gradient, and would get none."""
        reached = {members[-1]}
        for node in reversed(members):
            if node in reached and graph.value(node).requires_grad:
                reached.update(node.all_input_nodes)
        for node in members if any(map(steps.is_tracked, members)) else ():
            tensors = (arg for arg in node.all_input_nodes if not graph.is_number(arg))
            outside = (arg for arg in tensors if arg not in members and arg not in reached)
            if any(graph.value(arg).requires_grad for arg in outside):
                return node
        return None

    def _settled(self, root: fx.Node, frame: Frame) -> Places:
        """Grown again without each step that turns out not to fit. Empty if the last does not."""
        barred: set[fx.Node] = set()
        while root not in barred:
            members = list(places := self._grow(root, frame, barred))[::-1]
            if misfit := self._needless_alias(members):
                barred.add(misfit)
            elif misfit := self._unsafe_write(places, frame) or self._blocking_a_gradient(members):
                barred.add(misfit)
                why = endings.UNSAFE_WRITE if graph.writes_in_place(misfit) else endings.NO_GRADIENT
                self._obstacles |= dict.fromkeys([misfit, *misfit.all_input_nodes], why)
            else:
                return places
        return {}

    def _is_worth_a_kernel(self, members: list[fx.Node], frame: Frame) -> bool:
        if frame.extent == "row values" and not self._reducing.intersection(members):
            return False
        is_a_chain = sum(map(steps.does_work, members)) > 1 and graph.without_ones(frame.shape)
        return bool(is_a_chain or self._costly.intersection(members))

    def _placing_operands(self, places: Places, frame: Frame) -> list[fx.Node]:
        """The steps, with a view for each operand that broadcasting would misplace."""
        members: list[fx.Node] = []
        restored: dict[tuple[fx.Node, Shape], fx.Node] = {}
        for node, place in reversed(places.items()):
            for arg, own in self._argument_places(node, place, frame).items():
                if arg in places or frames.lies_at(arg, own):
                    continue
                if (arg, own) not in restored:
                    placed, restored[arg, own] = frames.through_a_view(arg, own, node)
                    self._positions[placed] = self._positions[node]
                    members.append(restored[arg, own])
                node.replace_input_with(arg, restored[arg, own])
            members.append(node)
        return members

    def _ending(self, root: fx.Node) -> Ending | None:
        if (reader := next(endings.readers(root), None)) is None:
            return None
        if self._steps[root].op == "total":
            reader, advice = root, endings.TOTAL
        elif isinstance(refusal := self.readings[reader], NotFusable):
            advice = endings.why_no_step(reader, refusal)
        else:
            advice = self._obstacles.get(root, endings.OTHER_SHAPE)
        return Ending(endings.step_name(reader), graph.location(reader), advice)

    def _chain(self, places: Places, frame: Frame) -> Chain:
        root = next(iter(places))
        private = {x for x in operands_of(list(places)) if self._aliasing.is_private(x, places)}
        members = self._placing_operands(places, frame)
        operands, results, device = (
            operands_of(members),
            results_of(members),
            graph.value(root).device,
        )
        terms = {node: steps.operand(node, k, device) for k, node in enumerate(operands)}
        for node in members:
            step = decompositions.read(node, terms.__getitem__)
            terms[node] = step.args[0] if step.op == "total" else step
            terms[node] = exactly(step) if node in self.feeding else terms[node]
        writes = last_writes(members).items()
        return Chain(
            *(members, operands, results, self._reducing.intersection(members)),
            first_site=next((node for node in members if node in self._costly), root),
            ending=self._ending(root),
            formula=tree.together([terms[node] for node in results]),
            extent=frame.extent,
            destinations={results.index(node): operands.index(target) for target, node in writes},
            private=frozenset(k for k, node in enumerate(operands) if node in private),
            keeps_bits=not self.feeding.keys().isdisjoint(members),
        )

    def _ending_at(self, root: fx.Node) -> Chain | None:
        for frame in self._frames(root):
            places = self._settled(root, frame) if self._fits(root, frame.of_result, frame) else {}
            members = list(places)[::-1]
            if len(operands_of(members)) > MAX_OPERANDS:
                self._obstacles |= dict.fromkeys(root.all_input_nodes, endings.TOO_LONG)
            elif members and self._is_worth_a_kernel(members, frame):
                return self._chain(places, frame)
        return None

    def chains(self) -> list[Chain]:
        """From the last to the first."""
        found = []
        for root in reversed(self.nodes):
            if (
                root in self._free
                and self._may_be_stored(root)
                and (chain := self._ending_at(root))
            ):
                self._free -= set(chain.steps)
                found.append(chain)
        return found


def find_chains(dynamo_graph: fx.Graph, most_results: int = MAX_RESULTS) -> list[Chain]:
    return Partition(dynamo_graph, most_results).chains()
