"""The gradient of a region, from the derivatives of its steps and never from a variant."""

from collections.abc import Sequence

from autoselect.catalogue.definition import Definition
from autoselect.core.errors import UnsupportedError
from autoselect.formula import tree
from autoselect.formula.primitives import PRIMITIVES, REDUCTIONS
from autoselect.formula.terms import BOTH_BOUNDS, Term
from autoselect.formula.tree import Node
from autoselect.region import references


def _clamp_between(g: Term, x: Term, low: Term, high: Term) -> list[Term]:
    return [
        (x >= low).where((x <= high).where(g, 0), 0),
        (x < low).where((low < high).where(g, 0), 0),
        (x > high).where(g, (high < low).where(g, 0)),
    ]


def _terms(nodes: Sequence[Node]) -> list[Term]:
    return [Term(node, "float32") for node in nodes]


def _of_users_op(op: Definition, grad: Node, operands: Sequence[Node]) -> list[Node]:
    """From its reference, or from its `derivative` if the reference cannot be traced."""
    try:
        reference = references.formula(op)
    except UnsupportedError:
        return references.given_gradients(op, grad, operands)
    *own, own_grad = (tree.argument(k, "float32") for k in range(len(operands) + 1))
    return [tree.substitute(f, [*operands, grad]) for f in gradients(reference, own_grad, own)]


def _passed_back(node: Node, g: Term) -> list[tuple[Node, Term | None]]:
    """Each argument of a step, with its share of the step's gradient."""
    args = node.args
    parts: Sequence[Term | None]
    if node.op == "scalar":
        parts = [g]
    elif node.op == "site" and not node.value.built_in:
        parts = _terms(_of_users_op(node.value, g.node, args))
    elif node.value == BOTH_BOUNDS:
        args = (*args[0].args, args[1])
        parts = _clamp_between(g, *_terms(args))
    else:
        is_named = node.op in ("site", "composite")
        derivative = (node.value if is_named else PRIMITIVES[node.op]).derivative
        if derivative is None:
            raise UnsupportedError("the gradient of one of its steps is left to autograd")
        parts = derivative(g, *_terms([node, *args]))
    return list(zip(args, parts, strict=True))


def step_by_step(root: Node) -> Node:
    """With each composite that has no derivative, and each user's row op, written out."""

    def change(node: Node) -> Node:
        if node.op == "composite" and node.value.derivative is None:
            formula = node.value.formula
        elif node.op == "site" and not node.value.built_in and node.value.reduces:
            formula = references.formula(node.value)
        else:
            return node
        return tree.convert(tree.substitute(step_by_step(formula), node.args), node.dtype)

    return tree.transform(root, change)


def _add(adjoints: dict[Node, Term], node: Node, part: Term | None) -> None:
    if part is not None:
        adjoints[node] = adjoints[node] + part if node in adjoints else part


def gradients(
    region: Node, grad: Node, wanted: Sequence[Node], is_by_row: bool = False
) -> list[Node]:
    """One formula for each wanted input, at every element. `is_by_row` is for one result a row.

    Summing over a broadcast is linear, so it waits: until a row's reduction, or else until the end.
    A gradient that is already a whole row's is kept apart from those that have yet to be summed.
    """
    region = step_by_step(region)
    of_elements: dict[Node, Term] = {}
    of_rows: dict[Node, Term] = {}
    (of_rows if is_by_row else of_elements)[region] = Term(grad, "float32")
    for node in reversed(tree.walk(region)):
        if node.op == "input" and (whole := of_rows.get(node)):
            _add(of_elements, node, whole.column().compare("eq", 0).where(whole, 0))
        if not node.args or node.dtype == "bool":
            continue
        if node.op in REDUCTIONS:
            _add(of_rows, node, of_elements[node].apply("sum") if node in of_elements else None)
        for adjoints in [of_rows] if node.op in REDUCTIONS else [of_elements, of_rows]:
            for arg, part in _passed_back(node, adjoints[node]) if node in adjoints else ():
                _add(of_elements if node.op in REDUCTIONS else adjoints, arg, part)
    if not all(operand in of_elements for operand in wanted):
        raise UnsupportedError("an operand that needs a gradient is only compared")
    return [of_elements[operand].node for operand in wanted]
