"""From a region, with a variant picked for each of its ops, to the formula of one kernel."""

import functools
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch

from autoselect.catalogue.definition import Definition
from autoselect.core.dtypes import HALVES, short_name
from autoselect.core.errors import UnsupportedError
from autoselect.formula import primitives, text, tree
from autoselect.formula.terms import PART_OF_SUM, ScalarUse, Term, primitive_of, sites, unmarked
from autoselect.formula.tree import Node
from autoselect.selection.recipe import Candidate

# The sites of one op in one dtype all take the same variant.
Axis = tuple[Definition, str]
# Given a site and its arguments in float32, it gives what computes the site.
AtSite = Callable[[Node, list[Node]], Node]

_MAY_END_IN_A_PRODUCT = ("site", "composite", "mul", "div", "div_rn", "pow")
_ARITHMETIC: dict[str, Callable[[Any, Any], torch.Tensor]] = {
    "add": torch.add,
    "sub": torch.sub,
    "mul": operator.mul,
    "div": torch.div,
    "pow": torch.pow,
}


def axes(region: Node) -> dict[Axis, str]:
    """Each with the label that picks know it by."""
    labels: dict[Axis, str] = {}
    for axis in dict.fromkeys((site.value, site.dtype) for site in sites(region)):
        label = re.sub(r"\W", "_", axis[0].name)
        labels[axis] = f"{label}_{len(labels) + 1}" if label in labels.values() else label
    return labels


@functools.cache
def _is_narrowed(use: ScalarUse, dtype: str, device: torch.device) -> bool:
    """Whether eager rounds a scalar to 16 bits before using it. That varies, so it is asked."""
    if use.step not in _ARITHMETIC:
        return True
    x = torch.linspace(0.01, 1, 256, dtype=torch.float32, device=device).to(getattr(torch, dtype))
    wide = torch.tensor(0.1234567, dtype=torch.float32, device=device)
    results = []
    for scalar in (wide, wide.to(x.dtype).float()):
        given = scalar if use.is_tensor else scalar.item()
        results.append(_ARITHMETIC[use.step](*((x, given) if use.position else (given, x))))
    return torch.equal(*results)


def _only_scaled(root: Node) -> set[Node]:
    """The values that are only multiplied or divided on their way to the result.

    No FMA can take them in, so they need no fence, which costs a device's kernel all of its FMAs.
    """
    found: set[Node] = set()
    rounded: set[Node] = set()
    *earlier, last = tree.results(root)
    for result in earlier:  # Later steps read these as they are stored.
        rounded.update(tree.walk(result))
    for node in reversed(tree.walk(last)):
        if node not in rounded and node.dtype == root.dtype:
            found.add(node)
        if node not in found or primitive_of(node) not in primitives.SCALING:
            rounded.update(node.args)
    return found


def _scalar(node: Node, value: Node, device: torch.device) -> Node:
    if not _is_narrowed(node.value, node.dtype, device):
        return value
    if value.op != "const":
        return tree.cast(value, node.dtype)
    number = torch.tensor(value.value, dtype=getattr(torch, node.dtype), device="cpu").item()
    return tree.node("const", "float32", value=number)


def picked(labels: Mapping[Axis, str], candidate: Candidate) -> AtSite:
    picks = {pick.site: pick for pick in candidate.picks if not pick.in_half}
    if picks.keys() != set(labels.values()):
        raise UnsupportedError("it does not pick one variant for each op")
    return lambda site, args: site.value.formula(picks[labels[site.value, site.dtype]], args)


def _gathered_first(value: Node, index: Node) -> Node:
    """A gather of the operands in the place of one of `value`, which saves a pass over the row."""
    at_index: dict[Node, Node] = {}
    for node in tree.walk(value):
        if node.op == "input":
            gathered = tree.node("gather", "float32", [tree.convert(node, "float32"), index])
            at_index[node] = tree.convert(_expanded(gathered), node.dtype)
        elif node.op in primitives.REDUCTIONS:
            at_index[node] = node
        else:
            args = [at_index[arg] for arg in node.args]
            at_index[node] = tree.node(node.op, node.dtype, args, node.value)
    return at_index[value]


def _expanded(node: Node) -> Node:
    primitive = primitives.PRIMITIVES.get(node.op)
    if primitive is None or primitive.expansion is None:
        return node
    return primitive.expansion(*(Term(arg, "float32") for arg in node.args)).node  # type: ignore[no-any-return]


def _computed(step: Node, at_site: AtSite | None) -> Node:
    """In primitives alone, unless there is no `at_site`. Its arguments are that already."""
    if step.op == "site" and at_site:
        return at_site(step, list(step.args))
    if step.op == "composite" and (at_site or not step.value.incumbent):

        def inner(node: Node) -> Node:
            return tree.convert(_computed(node, at_site), node.dtype)

        return tree.substitute(tree.transform(step.value.formula, inner), step.args)
    if step.op == "gather":
        return _gathered_first(*step.args) if at_site else _expanded(step)
    return _expanded(step)


def lower(
    root: Node, at_site: AtSite | None, device: torch.device, rounds_every_step: bool = False
) -> Node:
    """Each step is computed in float32, and its result is rounded as eager rounds it.

    With no `at_site`, it is for torch to evaluate, and keeps the steps that torch has whole.
    """
    unfenced = set() if rounds_every_step else _only_scaled(root)
    wanted = tree.results(root)
    wide: dict[Node, Node] = {}
    for node in tree.walk(root):
        if node.op == "results":
            return tree.together([tree.convert(wide[result], result.dtype) for result in wanted])
        args = [wide[arg] for arg in node.args]
        if node.op == "site" and at_site:
            result = at_site(node, args)
        elif node.op == "scalar":
            result = _scalar(node, args[0], device)
        elif node.op == "cast":
            result = tree.convert(args[0], node.dtype)
        elif node.op == "input" or node.dtype == "bool":
            result = tree.node(node.op, node.dtype, args, node.value)
        else:
            result = _computed(tree.node(node.op, "float32", args, node.value), at_site)
        if node is not root and node.op not in ("scalar", "const") and node.value != PART_OF_SUM:
            if node.dtype in HALVES:
                result = tree.convert(result, node.dtype)
            elif node not in unfenced and node.op in _MAY_END_IN_A_PRODUCT:
                result = tree.node("fence", result.dtype, [result])
        is_final = node is root or node.dtype == "bool"
        wide[node] = result if is_final else tree.convert(result, "float32")
    return wide[root]


def describe(region: Node, operands: int) -> str:
    def override(node: Node, args: list[str]) -> str | None:
        if node.op in (*primitives.OPERATORS, "results"):
            return None
        if node.op == "cast" and len(node.args[0].args) == 2 and args[0].startswith("("):
            return f"{short_name(node.dtype)}{args[0]}"
        if node.op == "site":
            args = [*args, *(p for p in node.value.unusual_parameters if "=" in p)]
        if node.op == "composite":
            args = [*args, *node.value.parameters]
        is_named = node.op in ("site", "composite")
        function = node.value.name if is_named else node.op.removesuffix("_nan")
        return f"{short_name(node.dtype) if node.op == 'cast' else function}({', '.join(args)})"

    names = [f"x{k}" for k in range(operands)]
    lines, result = text.statements(unmarked(region), names, override=override)
    return "; ".join([*lines, result])
