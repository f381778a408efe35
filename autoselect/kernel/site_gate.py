"""Whether a variant may stand in for a site. The site is its own reference."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from autoselect.catalogue.definition import Definition
from autoselect.catalogue.subject import variant_formula
from autoselect.formula import tree
from autoselect.formula.evaluation import evaluate
from autoselect.formula.tree import Node
from autoselect.selection import probes
from autoselect.selection.gate import Standard
from autoselect.store.decision import Verdict
from autoselect.tolerance import Tolerance

# Computes a formula on CPU tensors: through a device's compiler, or else by emulation.
Compute = Callable[[Node, Sequence[torch.Tensor]], torch.Tensor]
# What even float64 loses of a small number, in such as log(1 + small).
_CANCELLED = 2.0**-51


def arguments(dtypes: Sequence[str]) -> list[Node]:
    return [tree.argument(position, dtype) for position, dtype in enumerate(dtypes)]


def retyped(written: Node, dtypes: Sequence[str]) -> Node:
    """A site's formula, which is read as float32, with its operands' real dtypes."""
    typed: dict[Node, tree.Operand] = {}
    for node in tree.walk(written):
        if node.op in ("input", "const"):
            typed[node] = node.value if node.op == "const" else arguments(dtypes)[node.value]
        elif node.op in ("cast", "bitcast"):
            typed[node] = tree.node(node.op, node.dtype, [typed[node.args[0]]])  # type: ignore[list-item]
        else:
            typed[node] = tree.apply(node.op, *(typed[arg] for arg in node.args), value=node.value)
    result = typed[written]
    assert isinstance(result, Node)
    return result


class SiteGate:
    def __init__(
        self,
        op: Definition,
        written: Node,
        dtypes: Sequence[str],
        result: str,
        tolerance: str | Tolerance,
        compute: Compute = evaluate,
        may_get_nan: bool = True,
    ) -> None:
        self._op, self._written, self._compute = op, written, compute
        self._dtypes, self._result = dtypes, result
        bound = op.bound(tolerance, result)
        self._bound = replace(bound, probes_nan=bound.probes_nan and may_get_nan)

    @functools.cached_property
    def _probes(self) -> list[torch.Tensor]:
        return probes.operands(self._dtypes, ["full"] * len(self._dtypes))

    @functools.cached_property
    def _own_results(self) -> torch.Tensor:
        formula = tree.convert(retyped(self._written, self._dtypes), self._result)
        return self._compute(formula, self._probes)

    def _reference(self, *operands: torch.Tensor) -> torch.Tensor:
        """The site's own value, NaN included, but the op's where the site overflows or cancels."""
        own, true = evaluate(self._written, operands, exact=True), self._op.reference(*operands)
        given_nan = functools.reduce(torch.logical_or, (x.isnan() for x in operands))
        is_sound = own.isfinite() & ~((own - true).abs() < _CANCELLED)
        return torch.where(is_sound | given_nan, own, true)

    def _against(self, reference: Callable[..., torch.Tensor]) -> Standard:
        op = self._op
        return Standard(
            self._probes, reference, self._own_results, self._result, self._bound, op.is_exempt
        )

    @functools.cached_property
    def _standard(self) -> Standard:
        return self._against(self._reference)

    def formula(self, variant: str) -> Node:
        return tree.convert(
            variant_formula(self._op, variant, arguments(self._dtypes)), self._result
        )

    def judge(self, variant: str) -> Verdict:
        results = self._compute(self.formula(variant), self._probes)
        return self._standard.judge(results, may_share_faults=True)

    def judge_as_written(self) -> Verdict:
        """The site itself, against the op that it spells."""
        return self._against(self._op.reference).judge(None)
