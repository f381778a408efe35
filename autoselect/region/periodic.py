"""The gate for a region's sines and cosines, which are no ops and so have no gate of their own.

A region's gate cannot judge them on huge arguments, where one rounding of the argument excuses any
result. That is where a vendor's range reduction fails.
"""

from dataclasses import replace

import torch

from autoselect.backends.layout import layout_of
from autoselect.backends.protocol import default_settings
from autoselect.catalogue.definition import Definition
from autoselect.catalogue.variant import Variant
from autoselect.formula import tree
from autoselect.formula.tree import Node
from autoselect.precision.verdict import Verdict
from autoselect.region.op_subject import OpSubject
from autoselect.region.tensor_subject import TensorSubject
from autoselect.selection.recipe import Candidate, Pick


def _as_op(name: str) -> Definition:
    op = Definition(name, getattr(torch, name), getattr(torch, name))
    op.add(Variant(name, lambda given: tree.apply(name, *given), "written"))
    return op


_STEPS = {name: _as_op(name) for name in ("sin", "cos")}


def verdicts(region: Node, subject: TensorSubject) -> list[Verdict]:
    """Of both functions, if the region has either: each is the other's derivative."""
    found = []
    for dtype in sorted({node.dtype for node in tree.walk(region) if node.op in _STEPS}):
        for name, op in _STEPS.items():
            operands = op.example((2, 64), dtype, subject.backend.device)
            step = OpSubject(op, subject.backend, operands, layout_of(operands), subject.tolerance)
            [built] = step.build([Candidate((Pick(name),))])
            if isinstance(built, Exception):
                raise built
            verdict = step.gate(built, default_settings(step.launch_space))
            found.append(replace(verdict, reason=verdict.reason and f"{verdict.reason}, in {name}"))
    return found
