"""The forms that are invented for an op, and for a region as a whole."""

import functools
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch

from autoselect.backends.instructions import InstructionSet
from autoselect.catalogue.definition import Definition
from autoselect.core.dtypes import FLOATS
from autoselect.core.errors import UnsupportedError
from autoselect.core.tolerance import Tolerance
from autoselect.formula import primitives, tree
from autoselect.formula.matching import function_of
from autoselect.formula.program import Input, Program
from autoselect.formula.tree import Node
from autoselect.invention.cost import Cost, varying_by
from autoselect.invention.inventing import for_chain, invent
from autoselect.precision import probes, rows
from autoselect.precision.chains import ChainRule, Operand
from autoselect.precision.demands import Demand
from autoselect.precision.emulation import judge_emulated
from autoselect.precision.op_rule import OpRule
from autoselect.precision.values import ValueOracle
from autoselect.selection.recipe import Pick

_EXPONENTIALS = ("exp", "exp2", "sigmoid", "tanh")
_ROW_LENGTH = 64
_ACROSS_A_DOMAIN = 1024


def _across(domain: tuple[float, float], dtype: str) -> torch.Tensor:
    """Closer together towards its ends, where a fit errs most."""
    low, high = np.clip(domain, -1e30, 1e30)
    share = (1 - np.cos(np.linspace(0, np.pi, _ACROSS_A_DOMAIN))) / 2
    return probes.as_tensor(low * (1 - share) + high * share, dtype)


def _screening_oracle(op: Definition, dtype: str, tolerance: str | Tolerance) -> ValueOracle:
    rule = OpRule(op, tolerance)
    if op.reduces:
        return rule.oracle(*next(rows.probe_rows(dtype, _ROW_LENGTH, weights=op.arity - 1)))
    operands = probes.few_operands([dtype] * op.arity)
    if op.domain and op.arity == 1:
        [x], (low, high) = operands, op.domain
        operands = [torch.cat([_across(op.domain, dtype), x[~((x < low) | (x > high))][::4]])]
    elif op.domain:
        operands = [probes.moved_into(op.domain, x) for x in operands]
    return rule.oracle(operands)


def written_formulas(op: Definition) -> tuple[Node, ...]:
    """Its variants', in float32."""
    found = []
    for name in op.variants:
        with suppress(UnsupportedError):  # Its own candidate reports that.
            found.append(op.formula_in_float32(name))
    return tuple(found)


@functools.lru_cache(maxsize=1024)
def for_op(
    op: Definition,
    written: tuple[Node, ...],
    dtype: str,
    tolerance: str | Tolerance,
    instructions: InstructionSet,
) -> Sequence[Pick]:
    """`written` are formulas of it in float32. The screen runs on the CPU, whatever the device."""
    try:
        oracle = _screening_oracle(op, dtype, tolerance)
    except Exception:  # A user's reference may need its device. Its written variants still race.
        return ()
    screen = functools.partial(judge_emulated, oracle=oracle, instructions=instructions)
    is_unary = op.arity == 1 and not op.reduces
    to_fit = (tree.argument(0, "float32"), oracle, op.domain) if is_unary else None
    return invent(written, Cost(instructions, varying_by(op.accesses)), screen, to_fit)


def _sums_a_product(formula: Node) -> bool:
    """That sum would show any change of the product's last bit. An exponential rounds as much."""
    summed: set[Node] = set()
    for node in reversed(tree.walk(formula)):
        passes_on = node.op in (*primitives.SCALING, "fence")
        if node in summed if passes_on else function_of(node) not in _EXPONENTIALS:
            summed.update(node.args)
    return any(node.op == "fence" for node in summed)


def rule_for_region(
    written: Node, inputs: Sequence[Input], tolerance: str | Tolerance, instructions: InstructionSet
) -> ChainRule | None:
    """Value by value and for any scalars, which the region's own rule does not ask.

    None for a region that keeps its steps as they are.
    """
    program = Program(written, tuple(inputs))
    is_plain = len(program.output_dtypes) == 1 and not program.reduces
    if tolerance == "strict" or not is_plain or any(each.dtype not in FLOATS for each in inputs):
        return None
    if _sums_a_product(written):
        return None
    operands, demand = tuple(Operand(each.dtype) for each in inputs), Demand.strictest(len(inputs))
    start = tree.without("fence", written)
    return ChainRule(start, operands, tolerance, demand, frozenset(), instructions)


@functools.lru_cache(maxsize=1024)
def for_region(rule: ChainRule, cheapest: Node, inputs: tuple[Input, ...]) -> Sequence[Pick]:
    """At most one, and only if it beats the `cheapest` combination of its ops' own forms."""
    cost = Cost(rule.instructions, varying_by([each.access for each in inputs]))
    try:
        # A copy, so that the cache does not keep the rule's probes.
        return for_chain(replace(rule), cost, ceiling=cost(cheapest))[:1]
    except UnsupportedError:  # Only Triton can run one of its variants.
        return ()
