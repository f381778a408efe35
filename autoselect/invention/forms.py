"""An invented formula as the data of a recipe, and back."""

import math
from collections.abc import Sequence
from typing import Literal

from autoselect.core.digest import digest
from autoselect.core.errors import UnsupportedError
from autoselect.formula import primitives, tree
from autoselect.formula.tree import Node
from autoselect.selection.recipe import Form, Pick, Signed, Step

MAX_STEPS = 200
_CASTS = ("cast", "bitcast")


def can_be_stored(formula: Node) -> bool:
    nodes = tree.walk(formula)
    return len(nodes) <= MAX_STEPS and all(
        math.isfinite(node.value) if node.op == "const" else node.op != "call" for node in nodes
    )


def _subtracting(node: Node) -> Node:
    """`x - 3` reads better than `x + -3`."""
    adds_a_negative = node.op == "add" and node.args[1].op == "const" and node.args[1].value < 0
    return node.args[0] - -node.args[1].value if adds_a_negative else node


def as_pick(formula: Node, origin: Literal["derived", "fitted"]) -> Pick:
    """It is named after its steps, so that two names differ if the formulas do."""
    nodes = tree.walk(tree.transform(formula, _subtracting))
    positions = {node: position for position, node in enumerate(nodes)}
    steps = tuple(
        Step(
            node.op,
            tuple(positions[arg] for arg in node.args),
            None if node.args else Signed(float(node.value)),
            node.dtype if node.op in _CASTS else node.value if node.op == "library" else None,
        )
        for node in positions
    )
    return Pick(f"{origin}_{digest(list(map(repr, steps)))[:6]}", form=Form(origin, steps))


def _value(step: Step, earlier: Sequence[tree.Operand], operands: Sequence[Node]) -> tree.Operand:
    if step.op == "const" and step.number is not None:
        return step.number
    if step.op == "input" and step.number in {float(k) for k in range(len(operands))}:
        return operands[int(step.number or 0)]
    primitive = primitives.PRIMITIVES.get(step.op)
    args = [earlier[position] for position in step.args if position < len(earlier)]
    if primitive and not primitive.expansion and primitive.arity == len(args) == len(step.args):
        if step.op in _CASTS:
            if step.name in primitive.takes and isinstance(args[0], Node):
                return tree.node(step.op, str(step.name), [args[0]])
        elif step.name in (primitives.LIBRARY if step.op == "library" else [None]):
            return tree.apply(step.op, *args, value=step.name)
    raise UnsupportedError("its formula has a step that is not known")


def formula_of(form: Form, operands: Sequence[Node], may_reduce: bool = False) -> Node:
    """The steps may come from a file. Raises UnsupportedError if they are not a formula."""
    if len(form.steps) > MAX_STEPS:
        raise UnsupportedError(f"its formula has more than {MAX_STEPS} steps")
    if not may_reduce and any(step.op in primitives.REDUCTIONS for step in form.steps):
        raise UnsupportedError("its formula reduces a row")
    values: list[tree.Operand] = []
    for step in form.steps:
        values.append(_value(step, values, operands))
    if not values or not isinstance(values[-1], Node):
        raise UnsupportedError("its formula does not depend on its operands")
    return values[-1]
