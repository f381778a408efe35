"""From a region, with a variant picked for each of its ops, to the formula of one kernel."""

import re
from collections.abc import Mapping

from autoselect.dtypes import short_name
from autoselect.errors import UnsupportedError
from autoselect.formula import text, tree
from autoselect.formula.tree import Node
from autoselect.model.terms import sites
from autoselect.op.definition import Definition
from autoselect.op.subject import IN_HALF, variant_formula

# The sites of one op in one dtype all take the same variant.
Axis = tuple[Definition, str]


def axes(region: Node) -> dict[Axis, str]:
    """Each with a label that a candidate's name can hold."""
    labels: dict[Axis, str] = {}
    for axis in dict.fromkeys((site.value, site.dtype) for site in sites(region)):
        label = re.sub(r"\W", "_", axis[0].name)
        labels[axis] = f"{label}_{len(labels) + 1}" if label in labels.values() else label
    return labels


def lower(root: Node, labels: Mapping[Axis, str], picks: Mapping[str, str]) -> Node:
    """Everything is computed in float32. Only a cast that the user wrote rounds on the way."""
    if picks.keys() != set(labels.values()) or any(p.endswith(IN_HALF) for p in picks.values()):
        raise UnsupportedError("it does not pick one variant for each op")
    wide: dict[Node, Node] = {}
    for node in tree.walk(root):
        args = [wide[arg] for arg in node.args]
        if node.op == "site":
            result = variant_formula(node.value, picks[labels[node.value, node.dtype]], args)
        elif node.op == "cast":
            result = tree.convert(args[0], node.dtype)
        elif node.op == "input" or node.dtype == "bool":
            result = tree.node(node.op, node.dtype, args, node.value)
        else:
            result = tree.node(node.op, "float32", args, node.value)
        is_final = node is root or node.dtype == "bool"
        wide[node] = result if is_final else tree.convert(result, "float32")
    return wide[root]


def describe(region: Node, operands: int) -> str:
    def override(node: Node, args: list[str]) -> str | None:
        if node.op in tree.INFIX or node.op == "neg":
            return None
        if node.op == "cast" and node.args[0].op in tree.INFIX and args[0].startswith("("):
            return f"{short_name(node.dtype)}{args[0]}"
        function = node.value.name if node.op == "site" else node.op.removesuffix("_nan")
        return f"{short_name(node.dtype) if node.op == 'cast' else function}({', '.join(args)})"

    lines, result = text.statements(region, [f"x{k}" for k in range(operands)], override=override)
    return "; ".join([*lines, result])
