"""The gradient of a region, from the derivatives of its steps and never from a variant."""

from collections.abc import Sequence

from autoselect.catalogue.definition import Definition
from autoselect.core.errors import UnsupportedError
from autoselect.formula import tree
from autoselect.formula.primitives import PRIMITIVES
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
        derivative = (node.value if node.op == "site" else PRIMITIVES[node.op]).derivative
        if derivative is None:
            raise UnsupportedError("the gradient of one of its steps is left to autograd")
        parts = derivative(g, *_terms([node, *args]))
    return list(zip(args, parts, strict=True))


def gradients(region: Node, grad: Node, wanted: Sequence[Node]) -> list[Node]:
    """One formula for each wanted input, at the shape of the result.

    Summing over a broadcast is linear, so it waits: until a row's sum, or else for autograd.
    """
    adjoints = {region: Term(grad, "float32")}
    for node in reversed(tree.walk(region)):
        if node not in adjoints or not node.args or node.dtype == "bool":
            continue
        for arg, part in _passed_back(node, adjoints[node]):
            if part is not None:
                adjoints[arg] = adjoints[arg] + part if arg in adjoints else part
    if not all(operand in adjoints for operand in wanted):
        raise UnsupportedError("an operand that needs a gradient is only compared")
    return [adjoints[operand].node for operand in wanted]
