"""The gate for a region's sines and cosines, which are no ops and so have no gate of their own.

A region's gate cannot judge them on huge arguments, where one rounding of the argument excuses any
result. That is where a vendor's range reduction fails.
"""

from dataclasses import replace

import torch

from autoselect.backends.layout import analyse
from autoselect.backends.protocol import Backend, default_settings
from autoselect.catalogue.definition import Definition
from autoselect.catalogue.subject import OpSubject
from autoselect.formula import tree
from autoselect.formula.tree import Node
from autoselect.store.decision import Verdict
from autoselect.tolerance import Tolerance

_STEPS = {
    function.__name__: Definition(function.__name__, function, function)
    for function in (torch.sin, torch.cos)
}


class _Step(OpSubject):
    def formula(self, name: str) -> Node:
        return tree.apply(name, tree.convert(tree.argument(0, self.dtype), "float32"))

    def describe(self, name: str, formula: Node) -> str:
        return f"tl.{name}(x)"


def verdicts(region: Node, backend: Backend, tolerance: str | Tolerance) -> list[Verdict]:
    """Of both functions, if the region has either: each is the other's derivative."""
    found = []
    for dtype in sorted({node.dtype for node in tree.walk(region) if node.op in _STEPS}):
        for name, op in _STEPS.items():
            operands = op.example((2, 64), dtype, backend.device)
            layout = analyse(operands)
            assert layout is not None
            step = _Step(op, backend, operands, layout, tolerance)
            [built] = step.build([name])
            if isinstance(built, Exception):
                raise built
            verdict = step.gate(built, default_settings(step.launch_space))
            found.append(replace(verdict, reason=verdict.reason and f"{verdict.reason}, in {name}"))
    return found
