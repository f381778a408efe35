"""Tells a difference that takes both signs from one that may be meant never to be positive.

In `exp(s - lse)` or `exp(g_last - g)`, one value bounds the other, which no sweep can know.
In `1 + exp(a - b)` the formula itself weighs the difference against 0, as a sigmoid does.
"""

import re
from collections.abc import Callable, Iterator

from autoselect.formula import primitives, tree
from autoselect.formula.tree import Node

_UNCHANGED = ("index", "converted", "cast")
_LINEAR = (*_UNCHANGED, *primitives.PASSING_ON, *primitives.DIVISIONS, "add", "sub", "mul", "fma")
_OF_A_MAXIMUM = re.compile(r"(?i)max|lse(?<!false)(?<!else)|log_?sum|(?<![a-z])m(?![a-z])")


def names_a_maximum(text: str) -> bool:
    """Or a log-sum-exp: `row_max`, `m_i`, `LSE`."""
    return bool(_OF_A_MAXIMUM.search(text))


def _bare(node: Node) -> Node:
    return _bare(node.args[0]) if node.op in _UNCHANGED else node


def _name(node: Node) -> str:
    return str(node.value) if node.op == "library" else node.op


def _leaves(node: Node) -> set[Node]:
    return {inner for inner in tree.walk(node) if inner.op == "leaf"}


def _sides(node: Node) -> tuple[Node, ...]:
    """Of a difference, with what is subtracted last."""
    if node.op == "add":
        for kept, negated in (node.args, node.args[::-1]):
            if negated.op == "neg":
                return kept, negated.args[0]
    return node.args if node.op == "sub" else ()


def _terms(node: Node) -> set[Node]:
    """What it is made of, without going into a function."""
    found, waiting = set(), [node]
    while waiting:
        if (term := waiting.pop()) not in found:
            found.add(term)
            waiting += term.args if term.op in _LINEAR else ()
    return found


def _of_both_signs(node: Node) -> Iterator[Node]:
    """The operands that this step would have no use for if their sign were known."""
    args = [_bare(arg) for arg in node.args]
    powers = [arg.args[0] for arg in args if _name(arg) in ("exp", "exp2")]
    adds_one = node.op == "add" and any(arg.op == "const" and arg.value == 1 for arg in args)
    # As in exp(r) + exp(-r).
    is_mirrored = node.op == "add" and len(powers) == 2 and _leaves(args[0]) == _leaves(args[1])
    if adds_one or is_mirrored or _name(node) == "log1p":
        yield from powers
    if _name(node) in ("sigmoid", "sinh", "cosh") or (node.op == "mul" and args[0] is args[1]):
        yield args[0]


def may_be_bounded(leaf: Node, step: Node, formula: Node, is_free: Callable[[Node], bool]) -> bool:
    """Whether a difference with another value may keep the leaf from overflowing in this step.

    `formula` holds the step. `is_free` says that a leaf shows no sign of being a maximum.
    """
    operands = (operand for node in tree.walk(formula) for operand in _of_both_signs(node))
    signed = {term for operand in operands for term in _terms(operand)}
    for node in tree.walk(step):
        if sides := _sides(node):
            kept, subtracted = map(_leaves, sides)
            is_a_pair = kept and subtracted and leaf in kept ^ subtracted and not kept & subtracted
            if is_a_pair and not (node in signed and all(map(is_free, subtracted))):
                return True
    return False
