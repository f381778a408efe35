"""Lines that overflow on ordinary inputs, found by evaluating them against float64.

Each loaded value is swept in turn, with the rest held at ordinary numbers. A row's sum or
maximum is treated as one element, so a softmax that subtracts its maximum is seen to be safe.
"""

import ast
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from autoselect.core.dtypes import FLOATS
from autoselect.core.errors import UnsupportedError
from autoselect.formula import tree
from autoselect.formula.evaluation import evaluate
from autoselect.formula.scope import JitSource
from autoselect.formula.tree import Node
from autoselect.kernel.document import Span
from autoselect.kernel.functions import Function, reachable
from autoselect.kernel.values import INTEGER
from autoselect.precision import overflow
from autoselect.tools.advice import differences
from autoselect.tools.advice.live_branches import Branches
from autoselect.tools.advice.paths import Trace, traces

_MAX_STEPS = 400


@dataclass(frozen=True)
class Hazard:
    function: Function
    syntax: ast.expr
    dtype: str
    #: Whether the dtype is that of a load or an argument, and not one that the source names.
    follows_a_load: bool
    #: Such as "NaN at x=88.75, expected 1".
    example: str
    formula: Node
    #: What a step of the formula holds, for each swept input whose true result is ordinary.
    values: Callable[[Node], torch.Tensor]


class _Judge:
    """Of one path through a function."""

    def __init__(self, trace: Trace, dtype_of: Callable[[ast.expr | None], str]) -> None:
        self._trace, self._dtype_of = trace, dtype_of
        self.function, self.values, self._syntax = trace.function, trace.values, trace.syntax
        self._roots = trace.roots()
        self._typings: dict[Node, dict[Node, Node]] = {}
        #: The steps that a swept value went through, and those in a formula that was not proved.
        self._tried: set[Node] = set()
        self._doubted: set[Node] = set()

    def _follows_a_load(self, leaf: Node) -> bool:
        """A matrix product is of the kind FLOAT, and gives float32."""
        return leaf in self._trace.data and self.values.kind(leaf) is None

    def _leaf_dtype(self, leaf: Node) -> str:
        if self._follows_a_load(leaf):
            return self._dtype_of(self._syntax.get(leaf))
        return kind if (kind := self.values.kind(leaf)) in FLOATS else "float32"

    def _typed(self, root: Node, leaves: list[Node]) -> dict[Node, Node]:
        """Each step with its real dtype, over the leaves as inputs."""
        typed: dict[Node, tree.Operand] = {}
        for node in tree.walk(root):
            args = [typed[arg] for arg in node.args]
            if node.op == "leaf":
                dtype = self._leaf_dtype(node)
                typed[node] = tree.argument(
                    leaves.index(node), dtype if dtype in FLOATS else "float32"
                )
            elif node.op == "const":
                typed[node] = float(node.value)
            elif node.op in ("index", "converted"):
                typed[node] = args[0]
            elif node.op == "cast" and isinstance(args[0], Node):
                typed[node] = tree.cast(args[0], node.dtype)
            elif node.op == "bitcast":
                raise UnsupportedError("its bits have no meaning in float64")
            else:
                typed[node] = tree.apply(node.op, *args, value=node.value)
        return {node: found for node, found in typed.items() if isinstance(found, Node)}

    def _is_free(self, leaf: Node) -> bool:
        """Not what a loop or an unread call gives, which may be a running maximum."""
        trace = self._trace
        if leaf not in trace.data and leaf not in trace.parameters:
            return self.values.kind(leaf) == INTEGER
        pointer = getattr(self._syntax.get(leaf), "args", [ast.Name("")])[:1]
        while pointer and isinstance(pointer[0], ast.BinOp):
            pointer = [pointer[0].left]
        names = [trace.names.get(leaf, ""), *map(ast.unparse, pointer)]
        return not any(map(differences.names_a_maximum, names))

    def _on_this_path(self, root: Node, leaf: Node) -> Node:
        """It is 0 where the leaf's value would have taken another branch."""
        for condition in self._trace.conditions:
            if leaf in tree.walk(condition):
                root = tree.apply("where", condition, root, tree.node("const", root.dtype, value=0))
        return root

    def _hazard(self, root: Node) -> Hazard | None:
        """The first in this formula. A second shows once that is mended."""
        nodes = tree.walk(root)
        for leaf in (n for n in nodes if n in self._trace.data or n in self._trace.held):
            if len(nodes) > _MAX_STEPS:
                raise UnsupportedError("it has too many steps")
            is_held = leaf in self._trace.held
            if is_held or self._leaf_dtype(leaf) in FLOATS:
                reached = {leaf}
                reached.update(node for node in nodes if reached.intersection(node.args))
                self._tried |= reached - {leaf}
                if not is_held and (hazard := self._swept(root, leaf)):
                    return hazard
        return None

    def _swept(self, root: Node, leaf: Node) -> Hazard | None:
        whole = self._on_this_path(root, leaf)
        leaves = [node for node in tree.walk(whole) if node.op == "leaf"]
        if whole not in self._typings:
            self._typings[whole] = self._typed(whole, leaves)
        typed = self._typings[whole]
        at = overflow.first_failure(typed[whole], typed[leaf], len(leaves))
        if at is None:
            return None
        inputs = overflow.inputs_for(typed[leaf], len(leaves))
        example = [x[at : at + 1] if len(x) > 1 else x for x in inputs]
        steps = [node for node in tree.walk(root) if node.args and node in typed]
        failing = (n for n in steps if n in self._syntax and overflow.fails(typed[n], example))
        culprit = next(failing, None)
        # It may be a product with 0, though the whole formula is not.
        if not culprit or overflow.first_failure(typed[culprit], typed[leaf], len(leaves)) is None:
            return None
        # The step that overflows comes before any division, which Triton widens.
        inner = (n for n in tree.walk(culprit) if n.args and n in typed)
        first = next(n for n in inner if not evaluate(typed[n], example).isfinite().all())
        if differences.may_be_bounded(leaf, first, culprit, self._is_free):
            return None
        if culprit in self._trace.guarded:
            return None
        self._doubted.update(steps)
        if self._is_a_helpers_own(culprit):
            return None
        return self._told(culprit, first, typed, leaf, example, inputs)

    def _told(
        self,
        culprit: Node,
        first: Node,
        typed: dict[Node, Node],
        leaf: Node,
        inputs: list[torch.Tensor],
        swept: list[torch.Tensor],
    ) -> Hazard:
        """`inputs` are the one point of `swept` that is shown, where `first` overflows."""
        formula = typed[culprit]
        got, expected = (float(evaluate(formula, inputs, exact)) for exact in (False, True))
        name = self._trace.names.get(leaf) or ast.unparse(self._syntax[leaf])[:40]
        given = float(evaluate(typed[leaf], inputs))
        example = f"{got:g} at {name}={given:g}, expected {expected:.4g}".replace("nan ", "NaN ", 1)
        is_cast = any(node.op == "cast" and leaf in node.args for node in tree.walk(culprit))
        is_ordinary = overflow.is_ordinary(formula, swept)

        def values(step: Node) -> torch.Tensor:
            held = evaluate(typed.get(step, step), swept)
            return held.expand_as(is_ordinary)[is_ordinary]

        return Hazard(
            function=self.function,
            syntax=self._syntax[culprit],
            dtype=typed[first].dtype,
            follows_a_load=self._follows_a_load(leaf) and not is_cast,
            example=example,
            formula=culprit,
            values=values,
        )

    def _is_a_helpers_own(self, culprit: Node) -> bool:
        """That is told at the helper's line."""
        called = getattr(self._syntax[culprit], "func", None)
        return called is not None and isinstance(self.values.of.get(called), JitSource)

    def hazards(self) -> list[Hazard]:
        found = {}
        for root in self._roots:
            try:
                if hazard := self._hazard(root):
                    found[hazard.syntax] = hazard
            except UnsupportedError:  # Such as integer arithmetic.
                self._doubted.update(tree.walk(root))
        return list(found.values())

    def unproved_helpers(self) -> Iterator[Function]:
        """Not one whose argument is bounded here, or whose bad results are masked or unused."""
        used = {node for root in self._roots for node in tree.walk(root)}
        for call, helper in self.function.calls.items():
            result = self.values.of.get(call)
            is_read = isinstance(result, Node) and result.args
            is_proved = is_read and (result not in used or result in self._tried - self._doubted)
            if call in self.values.of and not is_proved:
                yield helper


def find_hazards(
    kernel: Function, dtype_of: Callable[[ast.expr | None], str], branches: Branches
) -> Iterator[Hazard]:
    """In its helpers too. `dtype_of` gives a load's dtype, or with None a helper's argument's."""
    unproved = {kernel}
    for function in filter(unproved.__contains__, reachable(kernel)):
        found: dict[Span, Hazard] = {}
        # Launches that decide every test alike have the same paths.
        reaches = {frozenset(each.truths.items()): each for each in branches.reaches[function]}
        for reach in reaches.values():
            for trace in traces(reach):
                judge = _Judge(trace, dtype_of)
                for hazard in judge.hazards():
                    found.setdefault(function.document.span(hazard.syntax), hazard)
                unproved.update(judge.unproved_helpers())
        yield from found.values()
