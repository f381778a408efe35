"""The order in which a kernel goes over a row. Every backend follows it.

Reductions that do not depend on each other share a pass, and a last pass stores the results.
"""

from collections.abc import Collection, Sequence

from autoselect.formula import tree
from autoselect.formula.primitives import REDUCTIONS
from autoselect.formula.program import VARIES_ALONG_ROW, Input
from autoselect.formula.tree import Node


def passes_before(root: Node) -> dict[Node, int]:
    """For each node, how many passes must have ended before it is known."""
    counts: dict[Node, int] = {}
    for node in tree.walk(root):
        latest = max((counts[arg] for arg in node.args), default=0)
        counts[node] = latest + 1 if node.op in REDUCTIONS else latest
    return counts


def reductions_by_pass(root: Node) -> list[list[Node]]:
    counts = passes_before(root)
    reductions = [node for node in counts if node.op in REDUCTIONS]
    return [[n for n in reductions if counts[n] == number + 1] for number in range(counts[root])]


def varying(root: Node, inputs: Sequence[Input]) -> set[Node]:
    """The nodes whose value changes along a row."""
    found: set[Node] = set()
    for node in tree.walk(root):
        is_loaded = node.op == "input" and inputs[node.value].access in VARIES_ALONG_ROW
        follows = node.op not in REDUCTIONS and found.intersection(node.args)
        if is_loaded or follows or node.op == "column":
            found.add(node)
    return found


def by_row(root: Node, inputs: Sequence[Input]) -> set[Node]:
    """The nodes that have one value for each row."""
    found: set[Node] = set()
    for node in tree.walk(root):
        is_loaded = node.op == "input" and inputs[node.value].access == "row"
        if is_loaded or node.op in REDUCTIONS or found.intersection(node.args):
            found.add(node)
    return found - varying(root, inputs)


def needed_for(
    roots: Sequence[Node], among: Collection[Node], at_hand: Collection[Node] = ()
) -> list[Node]:
    """Those of `among` that lead to `roots`, in order, looking no further than those `at_hand`."""
    order = tree.walk(tree.together(roots))
    needed = set(roots)
    for node in reversed(order):
        if node in needed and node in among and node not in at_hand:
            needed.update(node.args)
    return [node for node in order if node in needed and node in among]
