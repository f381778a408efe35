"""A formula's cost for one element. Work that many elements share counts for little."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from autoselect.backends.instructions import InstructionSet
from autoselect.formula import primitives, tree
from autoselect.formula.matching import function_of
from autoselect.formula.program import Access
from autoselect.formula.tree import Node

#: What a value changes with: some axes of a tile, and the passes of a loop.
Varies = frozenset[Hashable]
PASSES = "passes"

_COLUMNS = "columns"
_EVERYWHERE = frozenset(["rows", _COLUMNS])
_BY_ACCESS = {"full": _EVERYWHERE, "column": _EVERYWHERE, "row": frozenset(["rows"])}
# How many elements are taken to share a value, for each thing that it does not change with.
_SHARED_BY = 16


def varying_by(accesses: Sequence[Access]) -> tuple[Varies, ...]:
    return tuple(_BY_ACCESS.get(access, frozenset()) for access in accesses)


def is_scalar(varies: Varies) -> bool:
    return varies <= {PASSES}


def _is_one(node: Node) -> bool:
    return node.op == "const" and node.value == 1


def _is_reciprocal(node: Node) -> bool:
    return node.op == "div" and _is_one(node.args[0])


@dataclass(frozen=True)
class Cost:
    instructions: InstructionSet
    operands: tuple[Varies, ...]

    def varies(self, formula: Node) -> dict[Node, Varies]:
        """For each node, after its arguments."""
        found: dict[Node, Varies] = {}
        for node in tree.walk(formula):
            own = frozenset().union(*(found[arg] for arg in node.args))
            if node.op == "input":
                own = self.operands[node.value]
            found[node] = own - {_COLUMNS} if node.op in primitives.REDUCTIONS else own
        return found

    def _of_step(self, node: Node, varies: dict[Node, Varies], uses: Counter[Node]) -> float:
        instructions, costs = self.instructions, self.instructions.costs
        if node.op in primitives.HARDWARE and is_scalar(varies[node]):
            return math.inf  # It gains nothing there, and a scalar may be a Python number.
        if node.op in ("add", "sub") and instructions.has_multiply_add:
            products = (arg for arg in node.args if arg.op == "mul" and uses[arg] == 1)
            return 0 if any(varies[product] == varies[node] for product in products) else 1
        if node.op == "sub" and is_scalar(varies[node.args[0]]):
            return costs.get("subtract_from_scalar", 1)
        if node.op == "mul" and any(_is_one(arg) for arg in node.args):
            return 0
        if node.op == "mul" and instructions.undoes_reciprocals:
            divisors = (varies[arg] for arg in node.args if _is_reciprocal(arg))
            if any(is_scalar(own) or is_scalar(varies[node] - own) for own in divisors):
                return costs["div"]
        return costs.get(function_of(node), 1)

    def __call__(self, formula: Node) -> float:
        varies = self.varies(formula)
        uses = Counter(arg for node in varies for arg in node.args)
        whole = frozenset().union(*self.operands)

        def share(node: Node) -> float:
            own = varies[node.args[0] if node.op in primitives.REDUCTIONS else node]
            return float(_SHARED_BY ** -(len(whole - own) + is_scalar(own)))

        return sum(self._of_step(node, varies, uses) * share(node) for node in varies if node.args)
