"""From what is written to the few invented forms that are worth compiling and racing."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Literal

import numpy as np

from autoselect.core.errors import UnsupportedError
from autoselect.formula import primitives, tree
from autoselect.formula.matching import function_of
from autoselect.formula.tree import Node
from autoselect.invention import fitting, forms
from autoselect.invention.cost import Cost
from autoselect.invention.derivation import derive
from autoselect.precision.chains import ChainRule
from autoselect.precision.values import ValueOracle
from autoselect.precision.verdict import Verdict
from autoselect.selection.recipe import Pick

#: Each costs a cold key one compilation and one gate.
MOST_FORMS = 2
# A form must cost this much less than what is written. A smaller gain would not show in a race.
_LEAST_GAIN = 0.4
# A second form races only if it costs at most this much of the first.
_NEARLY = 1.15
_ARITHMETIC = ("input", "const", "add", "sub", "mul", "neg")


def _is_worth_rewriting(formula: Node) -> bool:
    """One that works on bits was tuned by hand, and no identity applies to those steps."""
    return forms.can_be_stored(formula) and all(n.dtype != "int32" for n in tree.walk(formula))


def _primitives(formula: Node) -> set[str]:
    return {node.op for node in tree.walk(formula)}


def _functions(formula: Node) -> tuple[str, ...]:
    return tuple(sorted(function_of(n) for n in tree.walk(formula) if n.op not in _ARITHMETIC))


def invent(
    written: Sequence[Node],
    costs: Cost,
    screen: Callable[[Node], Verdict],
    to_fit: tuple[Node, ValueOracle, fitting.Domain | None] | None = None,
    ceiling: float = math.inf,
) -> list[Pick]:
    """The cheapest first. `screen` is a quick gate, and `to_fit` is for a function of one value.

    `ceiling` is the cost of any other form that races anyway.
    """

    cost = functools.cache(costs)

    @functools.cache
    def is_precise(formula: Node) -> bool:
        try:
            return forms.can_be_stored(formula) and screen(formula).passed
        except UnsupportedError:
            return False

    def least(formulas: Iterable[Node], beside: Node | None = None) -> float:
        """The cost of the cheapest that is precise, and is as sure to pass the gate as `beside`."""
        unsure = set(costs.instructions.imprecise) - (_primitives(beside) if beside else set())
        sure = (formula for formula in formulas if not unsure & _primitives(formula))
        cheaper = (formula for formula in sorted(sure, key=cost) if cost(formula) < ceiling)
        return next(map(cost, filter(is_precise, cheaper)), ceiling)

    found: dict[Node, Literal["derived", "fitted"]] = {}
    with np.errstate(all="ignore"):
        starts = list(filter(_is_worth_rewriting, written))
        found |= dict.fromkeys(derive(starts, costs, is_precise), "derived")
        to_beat = least([*written, *found]) - _LEAST_GAIN
        if to_fit and (fitted := fitting.fit(*to_fit, costs, to_beat, is_precise)):
            # A fit is in its cheapest order already, so only a hardware form can improve it.
            has_hardware = any(map(costs.instructions.has, primitives.HARDWARE))
            improved = derive([fitted], costs, is_precise) if has_hardware else [fitted]
            found |= dict.fromkeys(improved, "fitted")
        # Two with the same functions differ only in their last bits, and would tie.
        cheapest: dict[tuple[str, ...], Node] = {}
        for formula in sorted(found, key=cost):
            limit = min(
                least(written, formula) - _LEAST_GAIN, least(cheapest.values(), formula) * _NEARLY
            )
            if cost(formula) < limit:
                cheapest.setdefault(_functions(formula), formula)
    return [forms.as_pick(formula, found[formula]) for formula in cheapest.values()][:MOST_FORMS]


def for_chain(rule: ChainRule, cost: Cost, ceiling: float = math.inf) -> list[Pick]:
    [operand, *others] = rule.operands
    is_unary = not others and operand.dtype == "float32"
    with np.errstate(all="ignore"):
        to_fit = (tree.argument(0, "float32"), rule.screening_oracle, None) if is_unary else None
    return invent([rule.written], cost, rule.screen, to_fit, ceiling)
