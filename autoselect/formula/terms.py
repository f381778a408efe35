"""Writing a region's steps as mathematics.

A region is a tree whose nodes have the dtypes that eager torch would give them. A `site` node
stands for a whole op, for which a variant is chosen later, and a `composite` node for one step that
is made of others. A `scalar` node marks a number or a 0-dimensional tensor that meets a 16-bit
step, which eager may or may not round to 16 bits first.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch

from autoselect.core.dtypes import HALVES
from autoselect.formula import primitives, tree
from autoselect.formula.tree import Node

#: The `value` of the minimum that ends a clamp with two bounds, whose gradient is its own.
BOTH_BOUNDS = "both bounds"
#: The `value` of the product in `add(x, y, alpha=a)`, which eager does as one multiply-add.
PART_OF_SUM = "part of a sum"


class ScalarUse(NamedTuple):
    step: str
    position: int
    is_tensor: bool


@dataclass(frozen=True, eq=False)
class Composite:
    """It is computed in float32 and rounded once, and its products may fuse with its sums."""

    name: str
    #: Over float32 arguments.
    formula: Node
    #: The numbers that are part of the formula, as text.
    parameters: tuple[str, ...] = ()
    #: Without one, its steps are differentiated.
    derivative: primitives.Derivative | None = None
    #: torch's own, if autograd could not follow the steps.
    incumbent: Callable[..., torch.Tensor] | None = None

    def __repr__(self) -> str:
        return f"<{self.name}{self.parameters} of {id(self.formula):#x}>"


@dataclass(frozen=True, eq=False)
class Term:
    """`dtype` is that of whatever is computed from this term."""

    node: Node
    dtype: str
    scalar: Literal["number", "tensor"] | None = None

    def marked(self, operand: Term | float, step: str, position: int) -> Node:
        """The operand's node, marked if it is a scalar that a 16-bit step might round."""
        node = node_of(operand)
        if self.dtype not in HALVES or node.dtype in (self.dtype, "bool"):
            return node
        if isinstance(operand, Term):
            kind = operand.scalar
        else:
            rounded = torch.tensor(node.value, dtype=getattr(torch, self.dtype), device="cpu")
            kind = None if rounded.item() == node.value else "number"
        use = ScalarUse(step, position, is_tensor=kind == "tensor")
        return tree.node("scalar", self.dtype, [node], use) if kind else node

    def step(self, op: str, *operands: Term | float, value: Any = None) -> Term:
        if op == "site" and value.constants:  # torch keeps an op's parameters in float32.
            args = list(map(node_of, operands))
        else:
            name = (value.primitive or op) if op == "site" else op
            args = [self.marked(operand, name, k) for k, operand in enumerate(operands)]
        if op in primitives.LOGIC:
            return Term(tree.node(op, "bool", args), self.dtype)
        for position in range(op == "where", len(args)):  # As in `x * (x > 0)`.
            if args[position].dtype == "bool":
                args[position] = tree.cast(args[position], self.dtype)
        dtype = "bool" if op in primitives.COMPARISONS else self.dtype
        return Term(tree.node(op, dtype, args, value), self.dtype)

    def apply(self, op: str) -> Term:
        return self.step(op, self)

    def site(self, op: Any, *operands: Term | float) -> Term:
        """`op` is a `Definition`."""
        return self.step("site", *(operands or [self]), value=op)

    def column(self) -> Term:
        return Term(tree.node("column", "float32"), self.dtype)

    def widened(self) -> Term:
        return Term(self.node, "float32")

    def where(self, chosen: Term | float, otherwise: Term | float) -> Term:
        return self.step("where", self, chosen, otherwise)

    def clamp(self, low: Term | float, high: Term | float) -> Term:
        return self.step("minimum_nan", self.step("maximum_nan", self, low), high)

    def compare(self, op: str, other: Term | float) -> Term:
        return self.step(op, self, other)

    def __lt__(self, other: Term | float) -> Term:
        return self.compare("lt", other)

    def __le__(self, other: Term | float) -> Term:
        return self.compare("le", other)

    def __gt__(self, other: Term | float) -> Term:
        return self.compare("gt", other)

    def __ge__(self, other: Term | float) -> Term:
        return self.compare("ge", other)

    def __add__(self, other: Term | float) -> Term:
        return self.step("add", self, other)

    def __radd__(self, other: float) -> Term:
        return self.step("add", other, self)

    def __sub__(self, other: Term | float) -> Term:
        return self.step("sub", self, other)

    def __rsub__(self, other: float) -> Term:
        return self.step("sub", other, self)

    def __mul__(self, other: Term | float) -> Term:
        return self.step("mul", self, other)

    def __rmul__(self, other: float) -> Term:
        return self.step("mul", other, self)

    def __truediv__(self, other: Term | float) -> Term:
        return self.step("div", self, other)

    def __rtruediv__(self, other: float) -> Term:
        return self.step("div", other, self)

    def __neg__(self) -> Term:
        return self.apply("neg")

    def __abs__(self) -> Term:
        return self.apply("abs")

    def __and__(self, other: Term) -> Term:
        return self.step("and", self, other)

    def __or__(self, other: Term) -> Term:
        return self.step("or", self, other)


def node_of(operand: Term | float) -> Node:
    if isinstance(operand, Term):
        return operand.node
    return tree.node("const", "float32", value=float(operand))


def unmarked(root: Node) -> Node:
    return tree.without("scalar", root)


def primitive_of(node: Node) -> str:
    """What a node computes, whether it is a plain step or the site of an op that is one too."""
    return (node.value.primitive or node.op) if node.op == "site" else node.op


def composite(
    derivative: primitives.Derivative | None = None,
    incumbent: Callable[..., torch.Tensor] | None = None,
) -> Callable[[Callable[..., Term]], Callable[..., Term]]:
    """Makes a function of terms into one step, which has this derivative."""

    def decorate(function: Callable[..., Term]) -> Callable[..., Term]:
        @functools.cache  # Not at import, where an op's site would import Triton.
        def record() -> Composite:
            own = tree.arguments(["float32"] * function.__code__.co_argcount)
            formula = function(*(Term(argument, "float32") for argument in own)).node
            return Composite(function.__name__.lstrip("_"), formula, (), derivative, incumbent)

        wide = Term(node_of(0), "float32")
        return lambda *operands: wide.step("composite", *operands, value=record())

    return decorate


def is_identity(node: Node) -> bool:
    """For a composite that changes only the gradient."""
    return node.op == "composite" and node.value.formula.op == "input"


def steps(root: Node) -> list[Node]:
    """Those inside its composites too."""
    found = []
    for node in tree.walk(root):
        found += [*steps(node.value.formula), node] if node.op == "composite" else [node]
    return found


def sites(root: Node) -> list[Node]:
    return [node for node in steps(root) if node.op == "site"]


def reduces(root: Node) -> bool:
    """Whether any step works on whole rows."""
    is_reduction = any(node.op in primitives.REDUCTIONS for node in steps(root))
    return is_reduction or any(site.value.reduces for site in sites(root))
