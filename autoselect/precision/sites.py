"""The rule for a site in a user's kernel, which is its own reference."""

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from autoselect.backends.instructions import InstructionSet
from autoselect.core.dtypes import FLOATS
from autoselect.core.tolerance import Tolerance
from autoselect.formula import tree
from autoselect.formula.evaluation import evaluate
from autoselect.formula.tree import Node
from autoselect.precision import probes
from autoselect.precision.bounds import Bound
from autoselect.precision.comparison import Array, Mask
from autoselect.precision.demands import Demand
from autoselect.precision.emulation import emulate, judge_emulated
from autoselect.precision.gate import gate
from autoselect.precision.op_rule import Specification
from autoselect.precision.values import ValueOracle
from autoselect.precision.verdict import Verdict

# Computes a formula on CPU tensors: through a device's compiler, or else by emulation.
Compute = Callable[[Node, Sequence[torch.Tensor]], torch.Tensor]
#: The promises of a line that narrow its probes.
NO_NAN, MODERATE = "no-nan", "moderate"
# What even float64 loses of a small number, in such as log(1 + small).
_CANCELLED = 2.0**-51
MOST_MODERATE = 2.0**40


def retyped(written: Node, dtypes: Sequence[str]) -> Node:
    """A site's formula, which is read as float32, with its operands' real dtypes."""
    typed: dict[Node, tree.Operand] = {}
    for node in tree.walk(written):
        if node.op in ("input", "const"):
            typed[node] = node.value if node.op == "const" else tree.arguments(dtypes)[node.value]
        elif node.op in ("cast", "bitcast"):
            typed[node] = tree.node(node.op, node.dtype, [typed[node.args[0]]])  # type: ignore[list-item]
        else:
            typed[node] = tree.apply(node.op, *(typed[arg] for arg in node.args), value=node.value)
    result = typed[written]
    assert isinstance(result, Node)
    return result


def _steps(formula: Node) -> set[Node]:
    """Only under an exponential is it all one where a minus stands, since exp(-0) is exp(0)."""
    last = tree.without("cast", formula).op
    nodes = tree.walk(tree.without("neg", formula) if last in ("exp", "exp2") else formula)
    return {node for node in nodes if (node.op, node.dtype) != ("cast", "float32")}


def is_exact(written: Node, dtypes: Sequence[str], variant: Node) -> bool:
    """Whether a variant that passes the gate also gives the site's very bits.

    It does if the two take the same steps. Probes that agree could not show it, and two ways to
    choose, such as `where` and `maximum`, differ in the sign of zero.
    """
    return _steps(retyped(written, dtypes)) == _steps(variant)


def bound_in_a_kernel(
    bound: Bound, tolerance: str | Tolerance, dtype: str, demand: Demand
) -> Bound:
    """An op's result may go anywhere. Here we see where it goes, and may ask less."""
    if tolerance != "default":
        return bound
    if not demand.keeps_small and dtype != "float16":  # Its subnormals are not that small.
        # Only the result may be flushed: the log of a flushed input is far from tiny.
        bound = replace(bound.with_flushing(), may_flush_subnormals=False)
    return replace(bound, keeps_exact=bound.keeps_exact and demand.keeps_exact)


@dataclass(eq=False)
class SiteRule:
    op: Specification
    written: Node
    #: Of its operands, and of its result.
    dtypes: Sequence[str]
    result: str
    tolerance: str | Tolerance
    demand: Demand
    promises: Collection[str]
    #: A device's way to compute, or with no device the instructions to emulate.
    compute: Compute | InstructionSet = evaluate

    @functools.cached_property
    def _probes(self) -> list[torch.Tensor]:
        return probes.operands(self.dtypes, ["full"] * len(self.dtypes))

    def _reference(self, *operands: torch.Tensor) -> torch.Tensor:
        """The site's own value, NaN included, but the op's where the site overflows or cancels."""
        own, true = evaluate(self.written, operands, exact=True), self.op.reference(*operands)
        given_nan = functools.reduce(torch.logical_or, (x.isnan() for x in operands))
        is_sound = own.isfinite() & ~((own - true).abs() < _CANCELLED)
        return torch.where(is_sound | given_nan, own, true)

    def _cannot_occur(self, *operands: Array) -> Mask:
        """By the line's promise, or by what the kernel divides by."""
        sizes = np.nan_to_num(np.abs(operands), nan=0, posinf=0)
        is_extreme = (sizes > 0) & ((sizes < 1 / MOST_MODERATE) | (sizes > MOST_MODERATE))
        found = np.asarray(is_extreme.any(0) & (MODERATE in self.promises))
        if len(sizes) > 1 and 1 not in self.demand.subnormal_operands:  # A divisor.
            found |= (sizes[1] > 0) & (sizes[1] < FLOATS["float32"].smallest_normal)
        return found

    @functools.cached_property
    def _oracle(self) -> ValueOracle:
        bound = replace(self.op, may_be_inexact=False).bound(self.tolerance, self.result)
        bound = bound_in_a_kernel(bound, self.tolerance, self.result, self.demand)
        bound = replace(bound, probes_nan=bound.probes_nan and NO_NAN not in self.promises)
        written = tree.convert(retyped(self.written, self.dtypes), self.result)
        if isinstance(self.compute, InstructionSet):
            own = emulate(written, self._probes, self.compute)
        else:
            own = self.compute(written, self._probes)
        basis = (self._probes, self._reference, own, self.result, bound)
        return ValueOracle(*basis, self._cannot_occur, may_share_faults=True)

    def judge(self, variant: Node) -> Verdict:
        """`variant` is a formula over operands of the site's dtypes."""
        step = self.demand.discontinuity
        if step and not is_exact(self.written, self.dtypes, variant):
            return Verdict(None, f"it is not exact, and feeds {step}")
        if isinstance(compute := self.compute, InstructionSet):
            return judge_emulated(variant, self._oracle, compute)
        formula = tree.convert(variant, self.result)
        return gate(lambda _: [compute(formula, self._probes)], [self._oracle])
